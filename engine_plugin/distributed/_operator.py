"""The NCCL variables with which an operator turns off a path that is broken on a machine."""

import json
import os
from contextlib import suppress
from pathlib import Path

P2P, NVLS, MNNVL = "NCCL_P2P_DISABLE", "NCCL_NVLS_ENABLE", "NCCL_MNNVL_ENABLE"
OFF = {P2P: "1", NVLS: "0", MNNVL: "0"}

_RECORD = "TPFUSE_OPERATOR_SWITCHES"
_SYSTEM_FILE = "/etc/nccl.conf"


def record_switches() -> None:
    """Call before an engine sets any of them itself. Child processes inherit the first call's record."""
    os.environ.setdefault(_RECORD, json.dumps(_in_environment()))


def switches() -> dict[str, str]:
    """Those that the operator set. As in NCCL, the environment wins over the user's file and the system's."""
    recorded = os.environ.get(_RECORD)
    users_file = os.environ.get("NCCL_CONF_FILE") or os.path.expanduser("~/.nccl.conf")
    in_files = _in_file(_SYSTEM_FILE) | _in_file(users_file)
    return in_files | (dict(json.loads(recorded)) if recorded else _in_environment())


def turned_off() -> frozenset[str]:
    """The variables whose value turns their path off."""
    return frozenset(name for name, value in switches().items() if value.strip() == OFF[name])


def _in_environment() -> dict[str, str]:
    return {name: os.environ[name] for name in OFF if name in os.environ}


def _in_file(path: str) -> dict[str, str]:
    with suppress(OSError):  # NCCL too skips a file that it cannot open
        lines = (line.partition("=") for line in Path(path).read_text(errors="replace").splitlines())
        return {name: value for name, _, value in lines if name in OFF}
    return {}
