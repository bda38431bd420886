"""Add SGLang's official wheel to an environment that has vLLM, for tools/sglang_shims to run on the CPU.

The two engines pin different versions of torch and transformers, and this keeps vLLM's. To run SGLang on a
GPU, give it an environment of its own: `pip install '.[sglang]'`.
"""

import re

from _pip import pip_install, requirements_of

SGLANG = "sglang==1.0.1"

# What SGLang imports to serve a text model, and vLLM does not bring.
MISSING = re.compile(r"(gguf|meteorjson|soundfile)\b")


def main() -> None:
    pip_install("--no-deps", SGLANG)
    pip_install("--no-warn-conflicts", *filter(MISSING.match, requirements_of("sglang")))


if __name__ == "__main__":
    main()
