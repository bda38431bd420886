"""The errors that tpfuse raises. Bad arguments raise plain `ValueError` and `TypeError`."""

__all__ = ["CollectiveError", "CollectiveMismatch", "CollectiveTimeout", "SetupError", "Unsupported"]


class Unsupported(ValueError):
    """A forced strategy cannot serve this call. Nothing was sent, and the communicator stays usable."""


class SetupError(RuntimeError):
    """A set-up step failed on some rank. Every rank raises it, with the same message."""


class CollectiveError(RuntimeError):
    """A call failed on the device. Its outputs are not valid, and the communicator stays failed."""


class CollectiveTimeout(CollectiveError, TimeoutError):
    """A peer did not arrive within `timeout_s`."""


class CollectiveMismatch(CollectiveError):
    """The ranks disagreed on the operation, dtype, shape, strategy or registered graph."""
