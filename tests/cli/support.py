import os
import re
import time
from pathlib import Path

import torch
from typer.testing import CliRunner

from engine_plugin.cli._app import app

ROOT = Path(__file__).parents[2]
ON_GPU = torch.cuda.is_available()
# Ranks that share a GPU have an NCCL arm only with a recent library, which vLLM's tests need too.
_NCCL = os.environ.get("VLLM_NCCL_SO_PATH")
MACHINE = (["--nccl-library", _NCCL] if _NCCL else []) if ON_GPU else ["--emulate"]


def tpfuse(*arguments):
    """Run the command in this process, which spares each test the import of torch."""
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)


def table_rows(text):
    """The cells of every line of the Markdown tables in `text`."""
    return [
        [cell.strip() for cell in line.split("|")[1:-1]] for line in text.splitlines() if line[:2] == "| "
    ]


def plot_text(svg):
    """Its lines of text, joined, since a long title wraps. matplotlib names each line in a comment."""
    return " ".join(re.findall(r"<!-- (.*?) -->", svg.read_text()))


def is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except (FileNotFoundError, ProcessLookupError):
        return False


def wait_until(condition, deadline_s=90):
    deadline = time.monotonic() + deadline_s
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)
