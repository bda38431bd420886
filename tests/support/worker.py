"""The inside of a worker process of `ranks.Ranks`."""

import ast
import faulthandler
import functools
import importlib.machinery
import multiprocessing
import os
import pickle
import signal
import sys
import threading
import traceback
from dataclasses import dataclass

import pytest
import torch
import torch.distributed as dist
from _pytest.assertion.rewrite import rewrite_asserts


@dataclass(frozen=True)
class Context:
    """What a test's function gets on each rank. On a GPU, torch's current stream is the rank's own."""

    rank: int
    world: int
    group: dist.ProcessGroup  # gloo
    device: torch.device
    emulate: bool
    sms: int | None  # this rank's share of a GPU that it shares
    cache: dict  # this worker's, until the pool is rebuilt
    monkeypatch: pytest.MonkeyPatch  # undone when the function returns

    def barrier(self):
        dist.barrier(self.group)

    def synchronize(self):
        if not self.emulate:
            torch.cuda.synchronize(self.device)


def stack_file(folder, index):
    return folder / f"stack-{index}"


def serve(pipe, index, size, folder, environment, shares_sms):
    stacks = stack_file(folder, index).open("w")
    faulthandler.enable(stacks)
    faulthandler.register(signal.SIGUSR1, stacks)
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    os.environ.clear()
    os.environ.update(environment)
    sys.meta_path.insert(0, _TestModuleFinder)
    torch.set_num_threads(1)
    worker = _Worker(index, size, folder, shares_sms)
    while True:
        task = pipe.recv_bytes()
        try:
            answer = pickle.dumps((worker.run(*pickle.loads(task)), None))
        except BaseException:  # pytest's own failures are not Exceptions
            answer = pickle.dumps((None, traceback.format_exc()))
        pipe.send_bytes(answer)


def _exit_with_parent():
    multiprocessing.parent_process().join()
    os._exit(1)


class _Worker:
    def __init__(self, index, size, folder, shares_sms):
        self._index, self._size, self._folder, self._shares_sms = index, size, folder, shares_sms
        self._groups, self._cache = {}, {}

    def run(self, members, function, args):
        if function is None:
            return self._make_group(members)
        device, sms = self._take_device(members)
        with pytest.MonkeyPatch.context() as monkeypatch:
            ctx = Context(
                rank=members.index(self._index),
                world=len(members),
                group=self._groups[members],
                device=device,
                emulate=device.type == "cpu",
                sms=sms,
                cache=self._cache,
                monkeypatch=monkeypatch,
            )
            result = function(ctx, *args)
        ctx.synchronize()
        return result

    def _make_group(self, members):
        if not dist.is_initialized():
            store = dist.FileStore(str(self._folder / "store"), self._size)
            dist.init_process_group("gloo", store=store, rank=self._index, world_size=self._size)
        self._groups[members] = dist.new_group(list(members))

    def _take_device(self, members):
        if not torch.cuda.is_available():
            return torch.device("cpu"), None
        gpus = torch.cuda.device_count()
        gpu = self._index % gpus
        torch.cuda.set_device(gpu)
        sharers = [index for index in members if index % gpus == gpu] if self._shares_sms else [self._index]
        stream, sms = _stream(gpu, sharers.index(self._index), len(sharers))
        torch.cuda.set_stream(stream)
        return torch.device("cuda", gpu), sms


@functools.cache
def _stream(gpu, slot, slots):
    if slots == 1:
        return torch.cuda.Stream(gpu), None
    from engine_plugin.cli._shared_gpu import own_sms

    return own_sms(gpu, slot, slots)


class _TestModuleFinder:
    """Gives the test modules pytest's assertions, which show the values that they compared."""

    @staticmethod
    def find_spec(name, path, target=None):
        spec = importlib.machinery.PathFinder.find_spec(name, path) if name.startswith("tests.") else None
        if spec and spec.origin:
            spec.loader = _RewritingLoader(name, spec.origin)
        return spec


class _RewritingLoader(importlib.machinery.SourceFileLoader):
    def get_code(self, fullname):
        prologue = self.get_data(self.path)
        tree = ast.parse(prologue, self.path)
        rewrite_asserts(tree, prologue, self.path)
        return compile(tree, self.path, "exec", dont_inherit=True)
