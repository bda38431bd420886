"""What the installers of the engines share."""

import importlib.metadata
import subprocess
import sys


def pip_install(*arguments: str) -> None:
    subprocess.run([sys.executable, "-m", "pip", "install", "--quiet", *arguments], check=True)


def requirements_of(distribution: str) -> list[str]:
    """Those of an installed distribution, without its extras'."""
    return [line for line in importlib.metadata.requires(distribution) or () if "extra ==" not in line]
