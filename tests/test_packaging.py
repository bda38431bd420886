"""An installed copy works away from the checkout, with csrc/ and configs/."""

import os
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
from packaging.requirements import Requirement

ROOT = Path(__file__).parents[1]
PROGRAM = """
import importlib.metadata, sys, torch, torch.distributed as dist
import engine_plugin
from engine_plugin import Communicator, Config

site, store, rank = sys.argv[1:]
assert engine_plugin.__file__.startswith(site)
entries = next(importlib.metadata.distributions(name="tpfuse", path=[site])).entry_points
assert {entry.group for entry in entries} == {"console_scripts", "sglang.srt.plugins", "vllm.general_plugins"}
dist.init_process_group("gloo", init_method=f"file://{store}", rank=int(rank), world_size=2)
with Communicator(config=Config(emulate=True)) as comm:
    total = comm.all_reduce(torch.ones(8, dtype=torch.bfloat16), strategy="one_shot_push")
    print(total[0].item(), comm.describe())
dist.destroy_process_group()
"""


def run(*command, **options):
    subprocess.run(list(map(str, command)), check=True, **options)


@pytest.mark.parametrize("way", ["wheel", "git"])
def test_an_installed_copy_sums(tmp_path, way):
    source, site = tmp_path / "source", tmp_path / "site"
    for name in ("engine_plugin", "csrc", "configs"):
        shutil.copytree(ROOT / name, source / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, source)
    if way == "wheel":
        # By way of the sdist, as a release is made.
        run(sys.executable, "-m", "build", "--no-isolation", "--outdir", tmp_path, source)
        (requirement,) = tmp_path.glob("*-py3-none-any.whl")
    else:
        identity = ["-c", "user.name=test", "-c", "user.email=test@example.invalid"]
        for command in (["init", "-q"], ["add", "."], [*identity, "commit", "-qm", "All"]):
            run("git", *command, cwd=source)
        requirement = f"git+{source.as_uri()}"
    run(
        sys.executable,
        "-m",
        "pip",
        "install",
        "--no-deps",
        "--no-build-isolation",
        "--target",
        site,
        requirement,
    )
    shutil.rmtree(source)

    command = [sys.executable, "-c", PROGRAM, str(site), str(tmp_path / "store")]
    options = {
        "cwd": tmp_path,
        "env": os.environ | {"PYTHONPATH": str(site)},
        "stdout": subprocess.PIPE,
        "text": True,
    }
    for process in [subprocess.Popen([*command, str(rank)], **options) for rank in range(2)]:
        output = process.communicate(timeout=300)[0]
        assert process.returncode == 0 and output.startswith("2.0 ") and "built-in plan" in output


@pytest.mark.parametrize("extra", ["vllm", "sglang", "cache-dit"])
def test_an_extra_never_downgrades_its_engine(extra):
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    (engine,) = project["optional-dependencies"][extra]
    assert {bound.operator for bound in Requirement(engine).specifier} == {">="}
