"""Process groups from MPI communicators, under a real mpiexec."""

import importlib.util
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from engine_plugin.distributed._mpi import is_mpi_communicator

MPIEXEC = shutil.which("mpiexec", path=f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}")
# Open MPI's switches. MPICH needs none.
PERMISSIONS = {
    "OMPI_ALLOW_RUN_AS_ROOT": "1",
    "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
    "OMPI_MCA_rmaps_base_oversubscribe": "1",
    "PRTE_MCA_rmaps_default_mapping_policy": ":oversubscribe",
}


@pytest.mark.skipif(not (MPIEXEC and importlib.util.find_spec("mpi4py")), reason="needs mpiexec and mpi4py")
def test_mpi_communicators_give_groups_with_or_without_a_default_group(tmp_path):
    # Under `-m mpi4py` one rank's exception ends them all.
    program = [sys.executable, "-m", "mpi4py", "-m", "tests.distributed.mpi_ranks", tmp_path / "store"]
    result = subprocess.run(
        [MPIEXEC, "-n", "3", *program],
        cwd=Path(__file__).parents[2],
        env=os.environ | PERMISSIONS | {"MPIEXEC_TIMEOUT": "300"},
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stderr
    assert "finished: [0, 1, 2]" in result.stdout


def test_mpi_is_not_started_by_asking_whether_something_is_a_communicator():
    assert not is_mpi_communicator(object())
    assert "mpi4py.MPI" not in sys.modules
