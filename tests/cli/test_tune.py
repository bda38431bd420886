import pytest

from engine_plugin.cli._tune import save
from engine_plugin.tuning._plan import Plan
from tests.cli.support import MACHINE, ON_GPU, tpfuse


def test_an_existing_file_is_kept(tmp_path):
    (tmp_path / "plan.yaml").write_text("mine")
    result = tpfuse("tune", tmp_path / "plan.yaml")
    assert result.exit_code == 2
    assert "--force" in result.stderr
    assert (tmp_path / "plan.yaml").read_text() == "mine"


@pytest.mark.skipif(ON_GPU, reason="needs a machine without a GPU")
def test_without_a_gpu_nothing_is_written(tmp_path):
    result = tpfuse("tune", tmp_path / "plan.yaml")
    assert result.exit_code == 2
    assert "no CUDA GPU" in result.stderr
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("name", ["plan.yaml", "plan.json", "PLAN.JSON"])
def test_a_saved_plan_opens_whatever_its_name(tmp_path, name):
    plan = Plan.built_in(8, "nvlink")
    save(plan.to_yaml(), {"nccl": "2.30", "tpfuse": "1", "summary": "8 ranks"}, tmp_path / name, force=False)
    assert Plan.from_file(tmp_path / name, 8, "nvlink") == plan


@pytest.mark.gpu
def test_the_plan_can_be_pinned(tmp_path):
    plan = tmp_path / "plan.yaml"
    plan.write_text("old")
    result = tpfuse("tune", plan, "--force", *MACHINE)
    assert result.exit_code == 0, result.output
    assert plan.read_text() in result.stdout
    (tmp_path / "options.yaml").write_text(f"plan: {plan}")
    result = tpfuse("bench", *MACHINE, "--config", tmp_path / "options.yaml", "--ops=plain", "--tokens=1")
    assert result.exit_code == 0, result.output
    assert "pinned plan" in result.stdout
