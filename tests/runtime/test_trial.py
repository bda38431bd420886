"""Multicast and fabric handles are first tried in child processes, where a fault costs only the path."""

import multiprocessing
import os
import shutil
import subprocess
import sys
from dataclasses import replace

import pytest
import torch

from engine_plugin import SetupError
from engine_plugin.collectives._candidates import AllCandidates
from engine_plugin.common._files import cache_folder, shipped
from engine_plugin.emulator._driver import HostDriver
from engine_plugin.runtime import _trial
from tests.support import Ranks
from tests.support.cases import (
    EXCHANGES,
    MULTICAST,
    Case,
    emulated,
    new_communicator,
    on_cpu,
    pattern,
    warnings_of,
)

UNICAST, ALL = (*EXCHANGES, "backend"), (*EXCHANGES, *MULTICAST, "backend")


def plant_in_child(ctx, code):
    if code and ctx.rank == 1:
        main = "from engine_plugin.runtime._trial_child import main; main()"
        ctx.monkeypatch.setattr(_trial, "COMMAND", [sys.executable, "-c", f"{code}\n{main}"])


def children_of(ctx):
    children, start = [], subprocess.Popen

    def watched(command, **options):
        process = start(command, **options)
        children.extend([process] * ("pass_fds" in options))
        return process

    ctx.monkeypatch.setattr(subprocess, "Popen", watched)
    return children


def start(ctx, machine, options, planted=""):
    ctx, children, warnings = on_cpu(ctx), children_of(ctx), warnings_of(ctx)
    assert multiprocessing.current_process().daemon  # as vLLM's workers are
    plant_in_child(ctx, planted)
    with emulated(ctx, machine, **options) as comm:
        Case(method="all_reduce").check(ctx, comm, (2,), (None,))
        assert all(child.returncode is not None for child in children)
        refused = comm.stats()["refused"]
        return {"strategies": comm.strategies, "refused": refused, "children": len(children)}, warnings


def verdict(ranks, function, *args):
    (first, warnings), (second, none) = ranks.run(2, function, *args, timeout=300)
    assert first == second and not none
    return first | {"warnings": warnings}


def change_facts(ctx, **facts):
    open_driver = HostDriver.__init__

    def changed(self):
        open_driver(self)
        self.facts = replace(self.facts, **facts)

    ctx.monkeypatch.setattr(HostDriver, "__init__", changed)


def with_another(ctx, what, options):
    if ctx.rank == 1 and what == "compiler":
        require_passed = _trial.Trials.require_passed
        ctx.monkeypatch.setattr(
            _trial.Trials,
            "require_passed",
            lambda self, *args: require_passed(replace(self, kernels="another"), *args),
        )
    elif ctx.rank == 1:
        change_facts(ctx, **{what: "another"})
    return start(ctx, "multicast,mps", options)


def with_a_cold_rank(ctx, cache_dir):
    return start(ctx, "multicast", {"cache_dir": cache_dir / "cold" if ctx.rank else cache_dir})


def test_a_pass_is_cached_for_these_gpus_their_driver_and_the_compiler(ranks, cache_dir):
    passed, options = {"strategies": ALL, "refused": {}, "warnings": []}, {"cache_dir": cache_dir}
    assert verdict(ranks, start, "multicast", options) == passed | {"children": 1}
    assert verdict(ranks, start, "multicast", options) == passed | {"children": 0}
    # Under MPS only a cached pass admits the path.
    assert verdict(ranks, start, "multicast,mps", options) == passed | {"children": 0}
    for what in ("uuid", "driver_release", "compiler"):
        assert verdict(ranks, with_another, what, options)["strategies"] == UNICAST
    (cache_dir / "cold").mkdir()
    (cache_dir / "cold" / "kernels").symlink_to(cache_dir / "kernels")
    assert verdict(ranks, with_a_cold_rank, cache_dir) == passed | {"children": 1}


def test_without_an_isolated_trial_a_path_must_be_asked_for(ranks, cache_dir):
    skipped = verdict(ranks, start, "multicast,mps", {"cache_dir": cache_dir})
    assert (skipped["strategies"], skipped["children"]) == (UNICAST, 0)
    (warning,) = skipped["warnings"]
    assert "with MPS on ranks 0, 1 no child process can try it safely; set multicast: true" in warning
    asked = verdict(ranks, start, "multicast,mps", {"cache_dir": cache_dir, "multicast": True})
    assert asked == {"strategies": ALL, "refused": {}, "children": 0, "warnings": []}
    assert not list(cache_dir.glob("trials/*"))

    hosts = "ranks_per_host=1,fabric,mps"
    assert (
        'set transport: "fabric"'
        in verdict(ranks, start, hosts, {"cache_dir": cache_dir})["refused"]["fabric"]
    )
    assert (
        verdict(ranks, start, hosts, {"cache_dir": cache_dir, "transport": "fabric"})["strategies"] == UNICAST
    )


def with_an_exclusive_gpu(ctx, options):
    if ctx.rank == 1:
        change_facts(ctx, compute_mode="exclusive mode")
    return start(ctx, "multicast", options)


def test_one_gpu_in_exclusive_mode_rules_out_the_trial(ranks, cache_dir):
    skipped = verdict(ranks, with_an_exclusive_gpu, {"cache_dir": cache_dir})
    assert (skipped["strategies"], skipped["children"]) == (UNICAST, 0)
    assert "with exclusive mode on rank 1 no child process can try it" in skipped["refused"]["multicast"]


def test_a_device_fault_costs_only_multicast(ranks, cache_dir):
    unmapped = "from engine_plugin.emulator import _runtime; _runtime.multicast_ranges = list"
    found = verdict(ranks, start, "multicast", {"cache_dir": cache_dir}, unmapped)
    assert found["strategies"] == UNICAST and not list(cache_dir.glob("trials/*"))
    assert (
        "failed on rank 1: ChildProcessError: the child process died (Aborted)"
        in found["refused"]["multicast"]
    )
    assert "is not a multicast address" in found["warnings"][0]


def hanging(ctx, cache_dir):
    ctx.monkeypatch.setattr(_trial, "STEP_TIMEOUT_S", 8)
    stuck = "import time; from engine_plugin.emulator._driver import HostDriver\n"
    return start(
        ctx,
        "fabric",
        {"cache_dir": cache_dir},
        stuck + "HostDriver.import_fabric = lambda *_: time.sleep(1e4)",
    )


def test_a_hang_costs_only_fabric(ranks, cache_dir):
    found = verdict(ranks, hanging, cache_dir)
    assert (found["strategies"], found["children"]) == (UNICAST, 1) and not list(cache_dir.glob("trials/*"))
    assert "failed on rank 1: TimeoutError: the child process hung for 8 s" in found["refused"]["fabric"]


def miscompiled(ctx, folder, machine, options):
    ctx.monkeypatch.setenv("CXX", f"{os.environ.get('CXX', 'c++')} -I{folder}")
    return start(ctx, machine, options | {"cache_dir": folder})


def test_a_multicast_store_that_lost_its_guard_is_refused(ranks, tmp_path):
    text, guard = (
        (shipped("csrc") / "emulator/common/ptx.cuh").read_text(),
        "if (wanted) emulator::multicast_store",
    )
    assert text.count(guard) == 1
    (tmp_path / "common").mkdir()
    (tmp_path / "common/ptx.cuh").write_text(text.replace(guard, "emulator::multicast_store"))
    (tmp_path / "kernels").mkdir(mode=0o700)
    for kernel in (cache_folder(None) / "kernels").glob("*"):
        if not any(name in kernel.name for name in MULTICAST):
            shutil.copy(kernel, tmp_path / "kernels")

    by_the_self_test = verdict(ranks, miscompiled, tmp_path, "multicast,mps", {"multicast": True})
    assert by_the_self_test["strategies"] == UNICAST and tuple(by_the_self_test["refused"]) == MULTICAST
    in_the_trial = verdict(ranks, miscompiled, tmp_path, "multicast", {})
    assert in_the_trial["strategies"] == UNICAST
    assert all(
        f"the self-test of {name} failed" in in_the_trial["refused"]["multicast"] for name in MULTICAST
    )


def try_on_the_gpu(ctx, cache_dir):
    """No test machine has multicast, so the children try the workspace that the parents already use."""
    wild_workspace = (
        "from engine_plugin.runtime._launcher import Launcher; attach = Launcher.attach\n"
        "Launcher.attach = lambda self, peers, *rest: attach(self, (1 << 46, peers[1]), *rest)"
    )
    with new_communicator(ctx, cache_dir=cache_dir) as comm:
        device, link = comm._endpoint.connection.device, comm._endpoint.launcher
        trials = _trial.Trials(link.bootstrap, device, comm.config, "", link.sms, AllCandidates, print)
        with ctx.monkeypatch.context() as patch, pytest.raises(SetupError, match="ILLEGAL_ADDRESS"):
            plant_in_child(replace(ctx, monkeypatch=patch), wild_workspace)
            trials.require_passed("fabric", "vmm")
        trials.require_passed("fabric", "vmm")
        x, total = pattern(ctx, 0, (3, 4096))
        assert torch.equal(comm.all_reduce(x), total)
        comm.check()


@pytest.mark.gpu
def test_a_childs_device_fault_leaves_the_parents_context_working(cache_dir):
    with Ranks(2, mps=False) as pool:
        pool.run(2, try_on_the_gpu, cache_dir, timeout=200)
    assert len(list(cache_dir.glob("trials/*"))) == 1


def compute_mode(ctx):
    with new_communicator(ctx) as comm:
        return comm._endpoint.launcher.driver.facts.compute_mode, bool(
            comm._endpoint.launcher.driver.facts.driver_release
        )


@pytest.mark.gpu
@pytest.mark.skipif(torch.cuda.device_count() != 1, reason="the ranks run under MPS only if they share a GPU")
def test_the_driver_tells_of_mps(ranks):
    assert ranks.run(2, compute_mode) == [("MPS", True)] * 2
