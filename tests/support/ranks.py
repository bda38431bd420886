"""A pool of long-lived worker processes that play the ranks of a test, watched from outside.

    def shifted_rank(ctx, offset):  # at module level, so that a worker can import it
        return ctx.rank + offset

    def test_shift(ranks):
        assert ranks.run(3, shifted_rank, 10) == [10, 11, 12]

Arguments and results are pickled: return CPU tensors. `worker.Context` says what `ctx` holds.
"""

import multiprocessing
import os
import pickle
import signal
import tempfile
import time
from contextlib import ExitStack
from multiprocessing.connection import wait
from pathlib import Path
from unittest import mock

import torch

from tests.support import worker

START_TIMEOUT_S = 180
# After one rank fails, the others get this long to fail too, before they count as waiting for it.
GRACE_S = 3


class RanksFailed(AssertionError):
    """Holds the traceback of each rank that raised, and the stack of each one that was stuck."""


class Ranks:
    """Starts at the first `run`, and again after a failure or a death. Also a context manager.

    `env` is added to the workers' environment before they import torch. With `mps=False`, ranks that
    share a GPU take turns on it, which is slow, but one's death does not reach the others.
    """

    def __init__(self, size=8, *, env=None, mps=True):
        self.size = size
        self._env = env or {}
        self._shares_sms = mps and 0 < torch.cuda.device_count() < size
        self._resources = ExitStack()
        self._workers = []

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()

    def run(self, world, function, *args, timeout=120, members=None, may_die=()):
        """Call `function(ctx, *args)` on `world` workers, and return the results by rank.

        `members` picks the workers, in rising order. Ranks in `may_die` may exit; their result is None.
        """
        __tracebackhide__ = True
        members = tuple(range(world) if members is None else members)
        if len(members) != world or list(members) != sorted(set(members) & set(range(self.size))):
            raise ValueError(f"members must be {world} rising numbers below {self.size}, not {members}")
        task = pickle.dumps((members, function, args))
        try:
            if not self._workers:
                self._start()
            if members not in self._groups:
                self._ask(range(self.size), pickle.dumps((members, None, ())), START_TIMEOUT_S)
                self._groups.add(members)
            results = self._ask(members, task, timeout, may_die)
        except BaseException:
            self.close()
            raise
        if may_die:
            self.close()
        return results

    def close(self):
        for process, _ in self._workers:
            process.kill()
        for process, pipe in self._workers:
            process.join()
            process.close()
            pipe.close()
        self._workers = []
        self._resources.close()

    def _start(self):
        self._folder = Path(
            self._resources.enter_context(tempfile.TemporaryDirectory(prefix="tpfuse-ranks-"))
        )
        self._groups = set()
        if self._shares_sms:
            from engine_plugin.cli._shared_gpu import mps_daemon

            self._resources.enter_context(mps_daemon())
        # The fork server imports torch once for all pools, so another environment needs a new process.
        starter = multiprocessing.get_context("spawn" if self._env else "forkserver")
        # With a GPU it imports no more than that: CUDA does not survive a fork once anything has touched it.
        preloaded = ["torch", "pytest"] if torch.cuda.is_available() else ["torch", worker.__name__]
        multiprocessing.set_forkserver_preload(preloaded)
        with mock.patch.dict(os.environ, self._env):
            if not self._shares_sms:
                os.environ.pop("CUDA_MPS_PIPE_DIRECTORY", None)
            for index in range(self.size):
                ours, theirs = starter.Pipe()
                settings = (index, self.size, self._folder, dict(os.environ), self._shares_sms)
                process = starter.Process(target=worker.serve, args=(theirs, *settings), daemon=True)
                process.start()
                theirs.close()
                self._workers.append((process, ours))

    def _ask(self, members, task, timeout, may_die=()):
        __tracebackhide__ = True
        waiting = {self._workers[index][1]: rank for rank, index in enumerate(members)}
        for pipe in waiting:
            pipe.send_bytes(task)
        results, failures = [None] * len(members), {}
        deadline = time.monotonic() + timeout
        while waiting and (ready := wait(list(waiting), deadline - time.monotonic())):
            for pipe in ready:
                rank = waiting.pop(pipe)
                try:
                    results[rank], failure = pickle.loads(pipe.recv_bytes())
                except (EOFError, ConnectionError):
                    failure = None if rank in may_die else self._obituary(members[rank])
                if failure:
                    failures[rank] = failure
                    deadline = min(deadline, time.monotonic() + GRACE_S)
        why = "still running after another rank failed" if failures else f"timed out after {timeout} s"
        stacks = self._stacks([members[rank] for rank in waiting.values()])
        failures |= {rank: f"{why}\n{stack}" for rank, stack in zip(waiting.values(), stacks, strict=True)}
        if failures:
            raise RanksFailed("".join(f"\n--- rank {rank}: {text}" for rank, text in failures.items()))
        return results

    def _obituary(self, index):
        process = self._workers[index][0]
        process.join(5)
        return f"died with exit code {process.exitcode}\n{worker.stack_file(self._folder, index).read_text()}"

    def _stacks(self, indices):
        for index in indices:
            if (process := self._workers[index][0]).is_alive():
                os.kill(process.pid, signal.SIGUSR1)
        if indices:
            time.sleep(0.5)
        files = [worker.stack_file(self._folder, index) for index in indices]
        return [file.read_text() if file.exists() else "before it had started" for file in files]
