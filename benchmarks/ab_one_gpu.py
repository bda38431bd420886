"""Run `tpfuse ab` with all of vLLM's ranks on one GPU. Arguments are those of `tpfuse ab`.

vLLM's allreduce then needs NCCL 2.30 or later: name one in VLLM_NCCL_SO_PATH. From the repository's root:
python -m benchmarks.ab_one_gpu MODEL --tp 2 ...
"""

import json
import os
import sys

from engine_plugin.cli._app import app
from engine_plugin.cli._shared_gpu import mps_daemon
from tools.vllm_shims import vllm_shims

if __name__ == "__main__":
    variables = vllm_shims.environment("one_gpu")
    os.environ.update(variables)
    # The arms inherit this list, not the variable's.
    sys.path[:0] = variables["PYTHONPATH"].split(os.pathsep)
    arguments = sys.argv[1:]
    if not any(argument.replace("_", "-").startswith("--additional-config") for argument in arguments):
        arguments += ["--additional-config", json.dumps({"tpfuse": vllm_shims.ONE_GPU_OPTIONS})]
    with mps_daemon():
        app(["ab", *arguments], prog_name="tpfuse")
