"""Prometheus metrics on an engine's own endpoint.

The counters are in the workers and the endpoint is in another process. Each worker saves its statistics in
a private folder from a thread, and a scrape reads the files, so no step waits for a scrape.
"""

import atexit
import json
import logging
import os
import shutil
import tempfile
import threading
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from prometheus_client.core import CounterMetricFamily, InfoMetricFamily, Metric
from prometheus_client.registry import Collector

FOLDER_VARIABLE = "TPFUSE_METRICS_DIR"
PERIOD_S = 1.0


def shared_folder() -> Path:
    """The folder of this engine. The first process to ask makes it, and those that it starts inherit it."""
    if FOLDER_VARIABLE not in os.environ:
        os.environ[FOLDER_VARIABLE] = tempfile.mkdtemp(prefix="tpfuse-metrics-")
        atexit.register(shutil.rmtree, os.environ[FOLDER_VARIABLE], ignore_errors=True)
    return Path(os.environ[FOLDER_VARIABLE])


class Publisher:
    """Saves what `read` returns once a period. It returns None when there is nothing new."""

    def __init__(
        self, read: Callable[[], dict[str, Any] | None], engine: int, rank: int, logger: logging.Logger
    ) -> None:
        self._read = read
        self._labels = {"engine": str(engine), "rank": str(rank)}
        self._file = shared_folder() / f"{engine}-{rank}.json"
        self._logger = logger
        self._stopped = threading.Event()
        threading.Thread(target=self._publish, name="tpfuse-metrics", daemon=True).start()

    def stop(self) -> None:
        self._stopped.set()

    def _publish(self) -> None:
        partial = self._file.with_suffix(".partial")
        try:
            while not self._stopped.wait(PERIOD_S):
                if (stats := self._read()) is not None:
                    partial.write_text(json.dumps({"labels": self._labels, "stats": stats}))
                    partial.replace(self._file)
        except OSError as error:
            self._logger.warning("tpfuse: this worker's metrics are no longer updated: %s", error)


class WorkerCollector(Collector):
    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def collect(self) -> Iterator[Metric]:
        worker = ["engine", "rank"]
        info = InfoMetricFamily("tpfuse", "The version, transport and plan in use.", labels=worker)
        calls = CounterMetricFamily("tpfuse_calls", "Calls, replays included.", labels=[*worker, "strategy"])
        size = CounterMetricFamily("tpfuse_bytes", "Bytes of input.", labels=[*worker, "strategy"])
        fallbacks = CounterMetricFamily(
            "tpfuse_fallbacks", "Calls left to the engine's own path.", labels=[*worker, "reason"]
        )
        timeouts = CounterMetricFamily("tpfuse_timeouts", "Calls that gave up on a peer.", labels=worker)
        for file in sorted(self._folder.glob("*.json")):
            saved = json.loads(file.read_text())
            labels, stats = [saved["labels"][name] for name in worker], saved["stats"]
            info.add_metric(labels, {name: str(stats[name]) for name in ("version", "transport", "plan")})
            for strategy, counts in stats["strategies"].items():
                calls.add_metric([*labels, strategy], counts["calls"])
                size.add_metric([*labels, strategy], counts["bytes"])
            for reason, count in stats["fallbacks"].items():
                fallbacks.add_metric([*labels, reason], count)
            timeouts.add_metric(labels, stats["timeouts"])
        yield from (info, calls, size, fallbacks, timeouts)
