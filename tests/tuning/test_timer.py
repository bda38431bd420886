import pytest
import torch

from engine_plugin.tuning import _timer


@pytest.mark.parametrize("head_start", [False, True])
def test_the_time_is_the_median_of_all_runs_but_the_first(monkeypatch, head_start):
    run_ms, elapsed_ms, stalls = iter([900, 2, 70, 3]), [], []

    class Event:
        def __init__(self, enable_timing):
            assert enable_timing

        def record(self, stream):
            self.ms = sum(elapsed_ms)

        def synchronize(self):
            pass

        def elapsed_time(self, end):
            return end.ms - self.ms

    def run():
        elapsed_ms.append(next(run_ms))
        return len(elapsed_ms)

    monkeypatch.setattr(torch.cuda, "Event", Event)
    monkeypatch.setattr(_timer, "spin_gpu", lambda cycles: stalls.append(len(elapsed_ms)))
    assert _timer.median_seconds(run, 3, head_start=head_start) == (0.003, 4)
    assert stalls == ([0] if head_start else [])


@pytest.mark.gpu
def test_a_captured_run_is_replayed_once_per_round_and_once_before():
    with torch.cuda.stream(torch.cuda.Stream()):
        count = torch.zeros(1, device="cuda").add_(1)
        replay = _timer.capture(lambda: count.add_(1))
        seconds, output = _timer.median_seconds(replay, 3, head_start=True)
        assert seconds > 0 and output is count and count.item() == 5
