"""The `tpfuse` command."""

__all__ = ["main"]


def main() -> None:
    """Run the command line."""
    from engine_plugin.cli._app import app

    app(prog_name="tpfuse")
