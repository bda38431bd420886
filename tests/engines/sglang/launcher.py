"""Imports SGLang once, and forks a process for each job whose folder arrives on standard input.

The imports are most of what starting SGLang costs. No plugin is loaded here, so each job loads its own.
"""

import gc
import importlib
import json
import os
import pkgutil
import sys
import traceback
from pathlib import Path

SLOW_IMPORTS = (
    "sglang.srt.entrypoints.engine",
    "sglang.srt.entrypoints.http_server",
    "sglang.srt.models.deepseek_v2",
    "sglang.srt.models.registry",
)


def run(folder):
    job = json.loads((folder / "job.json").read_text())
    os.environ.update(job["env"])
    os.chdir(folder)
    log = os.open(folder / "sglang.log", os.O_WRONLY | os.O_APPEND)
    os.dup2(log, 1)
    os.dup2(log, 2)
    result = pkgutil.resolve_name(job["function"])(*job["arguments"])
    (folder / "result.json").write_text(json.dumps(result))


def main():
    answers = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)
    if os.environ["TPFUSE_SGLANG_SHIMS"] == "cpu":  # CUDA would not survive the fork
        gc.disable()
        for module in SLOW_IMPORTS:
            importlib.import_module(module)
        gc.freeze()  # or each of SGLang's collections would walk, and so copy, all those objects
        gc.enable()
    for line in sys.stdin:
        if not (child := os.fork()):
            try:
                os.setsid()
                run(Path(line.strip()))
            except BaseException:
                traceback.print_exc()
            finally:
                sys.stdout.flush()
                os._exit(0)
        print(child, file=answers)
        os.waitpid(child, 0)


if __name__ == "__main__":
    main()
    os._exit(0)  # tearing down those imports takes seconds
