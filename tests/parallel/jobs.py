"""Real MPI jobs on this machine. The tests' own process never starts MPI."""

import os
import pickle
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path

import pytest
from support import ROOT

SECONDS = 300

ENVIRONMENT = {
    "PYTHONPATH": os.pathsep.join(map(str, [ROOT, ROOT / "tests", ROOT / "tests/parallel"])),
    "OMP_NUM_THREADS": "1",
    # There may be more ranks than cores, so one that waits must sleep. MPICH, then Open MPI.
    "MPIR_CVAR_ENABLE_HEAVY_YIELD": "1",
    "OMPI_MCA_mpi_yield_when_idle": "1",
    "OMPI_MCA_rmaps_base_oversubscribe": "1",
    "PRTE_MCA_rmaps_default_mapping_policy": ":oversubscribe",
    "OMPI_MCA_hwloc_base_binding_policy": "none",
}
if os.geteuid() == 0:
    ENVIRONMENT |= {"OMPI_ALLOW_RUN_AS_ROOT": "1", "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1"}


def mpiexec(ranks, *arguments):
    """Run Python on so many ranks. A job that hangs is ended, and fails the test."""
    path = os.pathsep.join([sysconfig.get_path("scripts"), os.environ["PATH"]])
    launcher = shutil.which("mpiexec", path=path)
    assert launcher, "there is no mpiexec: install cumoe with its test extra"
    command = [launcher, "-n", str(ranks), sys.executable, *map(str, arguments)]
    environment = os.environ | ENVIRONMENT
    environment["PYTHONPATH"] = os.pathsep.join([environment["PYTHONPATH"], *sys.path])
    pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen(command, env=environment, text=True, **pipes) as job:
        try:
            output = job.communicate(timeout=SECONDS)
        except subprocess.TimeoutExpired:
            job.terminate()  # which, unlike a kill, mpiexec passes on to the ranks
            pytest.fail(f"the job hung: {job.communicate()}")
    return subprocess.CompletedProcess(command, job.returncode, *output)


def launch(ranks, function, *arguments, engine="mpi"):
    """A job that calls `function(engine, *arguments)`, and the results of ranks that finish."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "task").write_bytes(pickle.dumps((engine, function, arguments)))
        job = mpiexec(ranks, __file__, folder)
        return job, [pickle.loads(x.read_bytes()) for x in sorted(Path(folder).glob("rank *"))]


def on_ranks(ranks, function, *arguments, engine="mpi"):
    """The results of a job that must succeed, by rank."""
    job, results = launch(ranks, function, *arguments, engine=engine)
    assert (job.returncode, len(results)) == (0, ranks), job.stderr
    return results


if __name__ == "__main__":
    from cumoe.parallel import connect

    folder = Path(sys.argv[1])
    name, function, arguments = pickle.loads((folder / "task").read_bytes())
    with connect(name) as engine:
        result = function(engine, *arguments)
    (folder / f"rank {engine.rank}").write_bytes(pickle.dumps(result))
