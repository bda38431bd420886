"""The checks of `tpfuse doctor` on the engines. A child imports each: that is slow, noisy, and can crash."""

import contextlib
import functools
import importlib.metadata
import importlib.util
import tempfile
from collections.abc import Iterator
from multiprocessing.connection import Connection
from pathlib import Path

from engine_plugin.cli._children import Child, Crashed, messages
from engine_plugin.cli._engines import Engine
from engine_plugin.cli._findings import Finding
from engine_plugin.cli._output import Failure
from engine_plugin.engines._hooks import untested_version


@contextlib.contextmanager
def start_check(engine: Engine) -> Iterator[Child]:
    work = functools.partial(_check, engine)
    with (
        tempfile.NamedTemporaryFile() as log,
        Child(f"{engine.name}'s import", work, "spawn", {}, Path(log.name)) as child,
    ):
        yield child


def engine_findings(engine: Engine, child: Child, timeout_s: float) -> list[Finding]:
    try:
        return list(messages([child], timeout_s))
    except Failure as failure:
        detail = failure.summary if isinstance(failure, Crashed) else str(failure)
        repair = f"Repair it until `python -c 'import {engine.package}'` works."
        return [Finding("problem", engine.name, detail, engine.fix_for_missing_packages(detail) or repair)]


def _check(engine: Engine, parent: Connection) -> None:
    name = engine.name
    if importlib.util.find_spec(engine.package) is None:
        return parent.send(Finding("skipped", name, "not installed"))
    patch_points = importlib.import_module(f"engine_plugin.engines.{engine.package}._patch_points")
    version, fix = (
        importlib.metadata.version(engine.package),
        f"Use {name} {patch_points.TESTED_VERSIONS[-1]}.",
    )
    warning = untested_version(name, version, patch_points.TESTED_VERSIONS)
    parent.send(Finding("note", name, warning, fix) if warning else Finding("ok", name, version))
    parent.send(engine.plugin())
    if missing := patch_points.check_patch_points():
        detail = "\n".join(missing)
        fix = engine.fix_for_missing_packages(detail) or (fix if warning else f"Reinstall {name}.")
        return parent.send(Finding("problem", f"{name} hooks", detail, fix))
    parent.send(Finding("ok", f"{name} hooks", "all present"))
