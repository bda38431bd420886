"""One line of `tpfuse doctor`'s report."""

from typing import Literal, NamedTuple


class Finding(NamedTuple):
    """A "note" costs something but stops nothing. A "problem" means that tpfuse fails, or does no work."""

    status: Literal["ok", "note", "problem", "skipped"]
    name: str
    detail: str
    fix: str | None = None
