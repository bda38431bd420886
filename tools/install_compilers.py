"""Install the NVRTC releases that users have, each in a folder of its own, for the machine-code tests."""

import sys
from pathlib import Path

from _pip import pip_install

# torch's CUDA 12 and CUDA 13 builds bring these. The newest is in the environment itself.
RELEASES = {"12.8": "nvidia-cuda-nvrtc-cu12==12.8.93", "13.0": "nvidia-cuda-nvrtc==13.0.88"}


def main() -> None:
    for version, requirement in RELEASES.items():
        pip_install(
            "--no-deps", "--upgrade", "--target", str(Path(sys.prefix, "nvrtc", version)), requirement
        )


if __name__ == "__main__":
    main()
