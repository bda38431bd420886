"""The checks of `tpfuse doctor` on vLLM. A child imports it, since that is slow, loud, and can crash."""

import contextlib
import functools
import importlib.metadata
import importlib.util
import os
import tempfile
from collections.abc import Iterator
from multiprocessing.connection import Connection
from pathlib import Path

from engine_plugin.cli._children import Child, messages
from engine_plugin.cli._findings import Finding
from engine_plugin.cli._output import Failure
from engine_plugin.engines._hooks import untested_version

_REINSTALL = "Install tpfuse with pip, into the environment that the engine runs in."


@contextlib.contextmanager
def vllm_check() -> Iterator[Child]:
    with (
        tempfile.NamedTemporaryFile() as log,
        Child("vLLM's import", _check_vllm, "spawn", {}, Path(log.name)) as child,
    ):
        yield child


def vllm_findings(child: Child, timeout_s: float) -> list[Finding]:
    try:
        return list(messages([child], timeout_s))
    except Failure as failure:
        return [Finding("problem", "vLLM", str(failure), "Repair it until `python -c 'import vllm'` works.")]


def _check_vllm(parent: Connection) -> None:
    if importlib.util.find_spec("vllm") is None:
        return parent.send(Finding("skipped", "vLLM", "not installed"))
    from engine_plugin.engines.vllm._seams import TESTED_VERSIONS, check_seams

    version, fix = importlib.metadata.version("vllm"), f"Use vLLM {TESTED_VERSIONS[-1]}."
    warning = untested_version("vLLM", version, TESTED_VERSIONS)
    parent.send(Finding("note", "vLLM", warning, fix) if warning else Finding("ok", "vLLM", version))
    parent.send(vllm_entry_point())
    missing = check_seams()
    hooks = Finding("ok", "vLLM hooks", "all present")
    parent.send(Finding("problem", "vLLM hooks", "\n".join(missing), fix) if missing else hooks)


def vllm_entry_point() -> Finding:
    finding = functools.partial(Finding, name="vLLM plugin")
    if not importlib.metadata.entry_points(group="vllm.general_plugins", name="tpfuse"):
        return finding(status="problem", detail="its entry point is not registered", fix=_REINSTALL)
    allowed = os.environ.get("VLLM_PLUGINS")
    if allowed is not None and "tpfuse" not in allowed.split(","):
        detail = f"VLLM_PLUGINS={allowed} leaves it out, so vLLM would ignore its options"
        return finding(status="problem", detail=detail, fix="Add tpfuse to VLLM_PLUGINS, or unset that.")
    return finding(status="ok", detail="registered")
