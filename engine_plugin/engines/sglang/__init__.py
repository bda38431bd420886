"""The SGLang plugin. Turn it on with `TPFUSE=1`."""

import os

from engine_plugin.engines.sglang._operator import record_operators_switches

__all__ = ["register"]


def register() -> None:
    """The entry point, which SGLang calls in each of its processes."""
    record_operators_switches()  # when off too: this process may start another engine, with the plugin on
    if not os.environ.get("TPFUSE"):
        return
    try:
        from engine_plugin.engines.sglang import _entry

        _entry.install()
    except Exception as error:
        # SGLang would log an Exception, and serve without us.
        raise SystemExit(f"tpfuse cannot start: {error}") from error
