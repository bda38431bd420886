"""Starts the arms one after another. Each does its imports while an earlier one has the GPU."""

import contextlib
import ctypes
import dataclasses
import functools
import itertools
import os
import random
import signal
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from engine_plugin.cli._children import Child, messages
from engine_plugin.cli._output import Failure
from engine_plugin.cli.ab._engine import Engine, Experiment, measure_engine
from engine_plugin.cli.ab._report import ArmResult

LOG_LINES_SHOWN = 40
PR_SET_PDEATHSIG = 1
SETTLE_S = 0.02  # for a step that an engine scheduled ahead, which would wait on the GPU for a stopped rank


@dataclasses.dataclass
class Trial:
    model: str
    arm: str
    experiment: Experiment  # It has one arm.
    variables: dict[str, str]
    log: Path
    prompts: Sequence[int] = ()  # the lengths whose time to the first token is measured
    first_token_ms: dict[int, list[float]] = dataclasses.field(default_factory=dict)
    result: ArmResult = dataclasses.field(default_factory=ArmResult)


def run(engine: Any, trials: list[Trial], timeout_s: float, interleave: bool = False) -> Iterator[None]:
    """Yield whenever trials have been measured. The first failure ends the run, as the GPU may be stuck.

    With `interleave`, a model's arms stay up together and take turns, one run at a time.
    """
    groups = [[trial] for trial in trials]
    if interleave:
        groups = [list(arms) for _, arms in itertools.groupby(trials, lambda trial: trial.model)]
    with contextlib.ExitStack() as cleanups:
        spawned = ([cleanups.enter_context(_child(engine, trial)) for trial in group] for group in groups)
        upcoming = next(spawned)
        for group in groups:
            children, upcoming = upcoming, next(spawned, upcoming)
            arms = [_turns(*arm, timeout_s, interleave) for arm in zip(group, children, strict=True)]
            while arms := [arm for arm in arms if next(arm, False)]:
                arms.reverse()  # so that no arm always follows the same one
            yield
            for child in children:
                with child, contextlib.suppress(Failure, OSError):  # A failed shutdown changes no result.
                    child.connection.send("close")
                    list(messages([child], timeout_s))


def _child(engine: Any, trial: Trial) -> Child:
    trial.log.write_text("")
    arm = trial.experiment.arms[0]
    variables = engine.environment(arm) | (trial.variables if arm == "tpfuse" else {})
    work = functools.partial(_work, engine, trial.experiment, trial.prompts)
    return Child(f"the {trial.arm} arm of {trial.model}", work, "spawn", variables, trial.log)


def _work(engine: Any, experiment: Experiment, prompts: Sequence[int], parent: Connection) -> None:
    engine.prepare(experiment)
    takes_turns = parent.recv()
    running = engine(experiment, experiment.arms[0])
    parent.send(("started", None))
    if takes_turns:
        # A stopped arm could not see that the command has been killed, and would keep the GPU's memory.
        ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, signal.SIGCONT)
        running.generate = functools.partial(_in_turn, parent, running.generate)
    parent.send(
        ("first token", {length: _first_token_ms(running, length, experiment.repeats) for length in prompts})
    )
    measure_engine(running, experiment, parent)


def _in_turn(parent: Connection, generate: Callable[..., Any], *args: Any) -> Any:
    time.sleep(SETTLE_S)
    parent.send(("waiting", os.getpgrp()))
    parent.recv()
    return generate(*args)


def _first_token_ms(engine: Engine, length: int, repeats: int) -> list[float]:
    """Of one request at a time, after a warm-up. No prompt repeats, so none is in a prefix cache."""
    draw = random.Random(length)
    prompts = [draw.choices(range(engine.vocabulary_size), k=length) for _ in range(repeats + 1)]
    return [1e3 * engine.generate([prompt], 1)[0].seconds[0] for prompt in prompts][1:]


def _turns(trial: Trial, child: Child, timeout_s: float, takes_turns: bool) -> Iterator[bool]:
    """Drives one arm. If it takes turns, this yields before each of its runs."""
    start, result = time.perf_counter(), trial.result
    try:
        with contextlib.suppress(OSError):  # If it has died, `messages` says how.
            child.connection.send(takes_turns)  # which also starts the engine
        for kind, value in messages([child], timeout_s):
            if kind == "started":
                print(f"Started {child.name} in {time.perf_counter() - start:.0f} s", file=sys.stderr)
            elif kind == "waiting":
                os.killpg(value, signal.SIGSTOP)  # An idle engine's workers would spin on the host's cores.
                # A signal arrives some time after it is sent, and the next arm must not run before that.
                os.waitid(os.P_PID, value, os.WSTOPPED | os.WEXITED | os.WNOWAIT)
                yield True
                os.killpg(value, signal.SIGCONT)
                child.connection.send("run")
            elif kind == "first token":
                trial.first_token_ms = value
            elif kind == "run":
                result.runs.append(value)
            elif not result.facts:
                result.facts = value
                child.connection.send("measure")
            else:
                result.facts = value
                return
    except Failure as failure:
        result.error = str(failure)
        tail = trial.log.read_text(errors="replace").splitlines()[-LOG_LINES_SHOWN:]
        raise Failure("\n".join([str(failure), f"The end of {trial.log}:", *tail])) from failure
