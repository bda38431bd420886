"""Keeps the tokens of a failed call from leaving the engine.

Only one worker returns a step's tokens, but any worker's garbage can spoil them:
- Its own calls. It reads the failure flag once the step has ended on the device.
- Its tensor-parallel peers'. A rank that gave up on this one in the step's last call still sends its share
  of the logits. So a step ends with one more tiny call, in which a failed rank stays silent.
- Earlier pipeline stages'. They pass their activations on without waiting for the device. So each tells the
  last stage, from a thread, when its part of the step has ended well.
"""

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from vllm.distributed.parallel_state import get_pp_group, get_tp_group
from vllm.v1.outputs import AsyncModelRunnerOutput

from engine_plugin.communicator import Communicator
from engine_plugin.engines._watchdog import Watchdog

VERDICT_TAG = 0x7F05E  # apart from vLLM's own messages between stages


@dataclass
class Step:
    end: torch.cuda.Event | None  # None on a CPU, where a call has ended when it returns
    earlier_stages: Future[None] | None = None

    def has_ended(self) -> bool:
        if self.end is None:
            return True
        torch.cuda.set_device(self.end.device)  # or a new thread would make a context on GPU 0
        return bool(self.end.query())

    def wait(self) -> None:
        if self.end is not None and not self.has_ended():
            self.end.synchronize()
        if self.earlier_stages is not None:
            self.earlier_stages.result()


class StepGuard:
    def __init__(self, communicator: Communicator, watchdog: Watchdog) -> None:
        self._communicator = communicator
        self._watchdog = watchdog
        self._device = get_tp_group().device
        self._stages = get_pp_group()
        # The engine's own path would not notice that a peer has failed.
        self._roll_call_strategy = next((name for name in communicator.strategies if name != "backend"), None)
        self._roll_call = torch.zeros(4, device=self._device)
        self._messenger = None
        if self._stages.world_size > 1 and get_tp_group().rank_in_group == 0:
            self._messenger = ThreadPoolExecutor(1, "tpfuse-stages")
        self.last_step = Step(None)

    def execute_model(self, original: Callable[..., Any], scheduler_output: Any) -> Any:
        self._watchdog.check()
        output = original(scheduler_output)
        if scheduler_output.total_num_scheduled_tokens:
            self.last_step = self._end_step()
            return self._guarded(output)
        return output

    def sample_tokens(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        return self._guarded(original(*args, **kwargs))

    def call_the_roll(self) -> None:
        if self._roll_call_strategy is not None:
            self._communicator.all_reduce(
                self._roll_call, out=self._roll_call, strategy=self._roll_call_strategy
            )

    def close(self) -> None:
        if self._messenger is not None:
            self._messenger.shutdown(wait=False, cancel_futures=True)

    def _end_step(self) -> Step:
        self.call_the_roll()
        end = None
        if self._device.type == "cuda":
            end = torch.cuda.Event(blocking=True)
            end.record()
        if self._messenger is None:
            return Step(end)
        if self._stages.is_last_rank:
            return Step(end, self._messenger.submit(self._hear_earlier_stages))
        self._messenger.submit(self._tell_last_stage, Step(end))
        return Step(end)

    def _tell_last_stage(self, step: Step) -> None:
        step.wait()
        ended_well = torch.zeros(1, dtype=torch.bool, device="cpu")
        try:
            self._watchdog.check()
            ended_well.fill_(True)
        finally:
            dist.send(ended_well, self._stages.last_rank, self._stages.cpu_group, VERDICT_TAG)

    def _hear_earlier_stages(self) -> None:
        ended_well = torch.zeros(1, dtype=torch.bool, device="cpu")
        for stage, rank in enumerate(self._stages.ranks[:-1]):
            dist.recv(ended_well, rank, self._stages.cpu_group, VERDICT_TAG)
            if not ended_well:
                raise RuntimeError(f"tpfuse: a call failed in pipeline stage {stage}; see that worker's log")

    def _guarded(self, output: Any) -> Any:
        if output is None or not self._stages.is_last_rank:
            return output
        step = self.last_step

        def checked(get_output: Callable[[], Any]) -> Any:
            result = get_output()
            step.wait()
            self._watchdog.check()
            return result

        if not isinstance(output, AsyncModelRunnerOutput):
            return checked(lambda: output)
        return _CheckedOutput(output, checked)


class _CheckedOutput(AsyncModelRunnerOutput):  # type: ignore[misc]
    # Not a hook on the output itself: that would be a cycle, and keep a step's tensors until a collection.
    def __init__(self, output: Any, checked: Callable[[Callable[[], Any]], Any]) -> None:
        self._output = output
        self._checked = checked

    def get_output(self) -> Any:
        return self._checked(self._output.get_output)

    def get_kv_connector_output(self) -> Any:
        return self._output.get_kv_connector_output()
