"""Keeps the tokens of a failed call from leaving the engine, and a slow start from counting as a failure.

Only one worker returns a step's tokens, but a failed call on any worker can corrupt them:
- On that worker. It reads the failure flag once the step has ended on the device.
- On a tensor-parallel peer. A rank that timed out in the last allreduce may still send its share of the
  logits, through the backend. So each step ends with a heartbeat: a tiny allreduce, in which a failed rank
  sends nothing and its peers time out.
- In another pipeline stage. Stages pass their results on without waiting for the device. So a thread in each
  tells the stage that returns the tokens whether its part of the step succeeded.
"""

from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist

from engine_plugin.communicator import Communicator
from engine_plugin.config import Config
from engine_plugin.engines._watchdog import GRACE_S, POLL_S, Watchdog

STATUS_TAG = 0x7F05E  # distinct from the tags of the engine's own messages between stages
WARM_UP_TIMEOUT_S = 1800.0  # one rank may compile for minutes while the others find their caches warm
LONGEST_TIMEOUT_S = 1e6  # the most that `Config` allows


@dataclass
class Step:
    end: torch.cuda.Event | None  # None on a CPU, where a call has ended when it returns
    other_stages: Future[None] | None = None

    def has_ended(self) -> bool:
        if self.end is None:
            return True
        torch.cuda.set_device(self.end.device)  # or a new thread would make a context on GPU 0
        return bool(self.end.query())

    def wait(self) -> None:
        if self.end is not None and not self.has_ended():
            self.end.synchronize()
        if self.other_stages is not None:
            self.other_stages.result()


class Steps:
    """Marks the end of each step on one worker.

    Args:
        communicators: Those whose ranks all take every step.
        stages: The engine's pipeline group.
        output_stage: The stage that returns tokens.
        leads_stage: Whether this worker reports the status of its stage.
    """

    def __init__(
        self,
        communicators: Sequence[Communicator],
        watchdog: Watchdog,
        device: torch.device,
        stages: Any,
        output_stage: int,
        leads_stage: bool,
    ) -> None:
        # A heartbeat must run in one of our kernels: the backend would not notice that a peer has failed.
        self._heartbeat_calls = [
            (each, each.strategies[0]) for each in communicators if each.strategies[0] != "backend"
        ]
        self._heartbeat_input = torch.zeros(4, device=device)
        self._watchdog = watchdog
        self._stages = stages
        self._output_stage = output_stage
        self._status_thread = None
        if stages.world_size > 1 and leads_stage:
            self._status_thread = ThreadPoolExecutor(1, "tpfuse-stages")

    @contextmanager
    def logging_failures(self) -> Iterator[None]:
        """Log a failed call before a step's error reaches the engine, which may kill this worker at once."""
        try:
            yield
        except Exception:
            self._watchdog.check()
            raise

    def heartbeat(self) -> None:
        for communicator, strategy in self._heartbeat_calls:
            communicator.all_reduce(
                self._heartbeat_input, strategy=strategy
            )  # `out` costs more than a new tensor

    def end(self) -> Step:
        """Collective. Call on the stream that has the step's work."""
        self.heartbeat()
        end = None
        if self._heartbeat_input.is_cuda:
            end = torch.cuda.Event(blocking=True)
            # Without the device's index, this call takes several times as long.
            end.record(torch.cuda.current_stream(self._heartbeat_input.get_device()))
        if self._status_thread is None:
            return Step(end)
        if self._stages.rank_in_group == self._output_stage:
            return Step(end, self._status_thread.submit(self._receive_statuses))
        self._status_thread.submit(self._send_status, Step(end))
        return Step(end)

    def confirm(self, step: Step) -> None:
        """Wait for the step's end, and raise if its results must not be used."""
        step.wait()
        self._watchdog.check()

    def close(self) -> None:
        if self._status_thread is not None:
            self._status_thread.shutdown(wait=False, cancel_futures=True)

    def _send_status(self, step: Step) -> None:
        succeeded = torch.zeros(1, dtype=torch.bool, device="cpu")
        try:
            self.confirm(step)
            succeeded.fill_(True)
        finally:
            dist.send(succeeded, self._stages.ranks[self._output_stage], self._stages.cpu_group, STATUS_TAG)

    def _receive_statuses(self) -> None:
        succeeded = torch.zeros(1, dtype=torch.bool, device="cpu")
        for stage, rank in enumerate(self._stages.ranks):
            if stage == self._output_stage:
                continue
            dist.recv(succeeded, rank, self._stages.cpu_group, STATUS_TAG)
            if not succeeded:
                raise RuntimeError(f"tpfuse: a call failed in pipeline stage {stage}; see that worker's log")


def serving_timeout_s(config: Config, engine_limit_s: float | None) -> float:
    """`timeout_s` if the user set it. Otherwise just under the engine's own limit on a step.

    A shorter wait would stop a server that the engine lets live. After a longer one the engine would report
    first, and it does not name the rank. A limit that is None or not positive is off.
    """
    if "timeout_s" in config.model_fields_set:
        return config.timeout_s
    if engine_limit_s is None or not 0 < engine_limit_s < 2 * LONGEST_TIMEOUT_S:
        return LONGEST_TIMEOUT_S
    # The engine's timer starts with the step, earlier than a call's, and our watchdog needs time to act.
    margin_s = max(engine_limit_s / 20, POLL_S + GRACE_S)
    return min(max(engine_limit_s - margin_s, engine_limit_s / 2), LONGEST_TIMEOUT_S)


class Deadline:
    """Keeps the timeout long through warm-up and the first `grace_steps` steps, which may still compile."""

    def __init__(self, communicators: Sequence[Communicator], timeout_s: float, grace_steps: int) -> None:
        self._communicators = communicators
        self._timeout_s = timeout_s
        self._grace_steps = grace_steps
        self.relax()

    def relax(self) -> None:
        self._set(max(self._timeout_s, WARM_UP_TIMEOUT_S))
        self._steps_seen = 0
        self._last_grace_step: Step | None = None

    def count(self, step: Step) -> None:
        self._steps_seen += 1
        if self._steps_seen == self._grace_steps:
            self._last_grace_step = step

    def arm_if_due(self) -> None:
        if self._last_grace_step is not None and self._last_grace_step.has_ended():
            self._last_grace_step = None
            self._set(self._timeout_s)

    def _set(self, seconds: float) -> None:
        for communicator in self._communicators:
            communicator.set_timeout(seconds)
