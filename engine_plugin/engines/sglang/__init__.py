"""The SGLang plugin. Turn it on with `TPFUSE=1`."""

import os

from engine_plugin.engines.sglang._operator import record_operators_switches

__all__ = ["register"]


def register() -> None:
    """The entry point, which SGLang calls in each of its processes."""
    record_operators_switches()  # even when off: this process may later start an engine with the plugin on
    if not os.environ.get("TPFUSE"):
        return
    try:
        from engine_plugin.engines.sglang import _entry

        _entry.install()
    except Exception as error:
        # SGLang would only log an Exception, and then serve without the plugin.
        raise SystemExit(f"tpfuse cannot start: {error}") from error
