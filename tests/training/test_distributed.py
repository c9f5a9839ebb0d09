"""How a launch is recognised. Nothing here connects; test_processes.py does."""

import importlib.util
import os

import jax
import pytest

from jaxnets.training import distributed

SRUN = "SLURM_STEP_NODELIST=localhost SLURM_NTASKS=4"
OWN = "JAXNETS_COORDINATOR=127.0.0.1:1234 JAXNETS_PROCESSES=2"


@pytest.fixture
def launch(monkeypatch):
    """Gives the arguments with which these variables make JAX initialise, or None."""
    calls, before = [None], jax.config.jax_enable_preemption_service
    monkeypatch.setattr(jax.distributed, "initialize", lambda **options: calls.append(options))
    for name in list(os.environ):
        if name.startswith(("SLURM_", "OMPI_", "PMI_", "JAXNETS_COORD", "JAXNETS_PROCESS")):
            monkeypatch.delenv(name)

    def call(variables, mpi4py=True):
        for pair in variables.split():
            monkeypatch.setenv(*pair.split("="))
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(importlib.util, "find_spec", lambda name: mpi4py or None)
            distributed.initialize()
        return calls[-1]

    yield call
    jax.config.update("jax_enable_preemption_service", before)


@pytest.mark.parametrize(
    ("variables", "method"),
    [
        ("", None),
        ("SLURM_NTASKS=4", None),
        (f"{SRUN} SLURM_STEP_NUM_TASKS=1", None),
        ("OMPI_COMM_WORLD_SIZE=1", None),
        (f"{SRUN} {OWN} JAXNETS_PROCESSES=1 JAXNETS_PROCESS_ID=0", None),
        (SRUN, "slurm"),
        (f"{SRUN} PMI_SIZE=4", "slurm"),
        (f"{SRUN} PMI_SIZE=8", "mpi4py"),
        (f"{SRUN} OMPI_COMM_WORLD_SIZE=4 OMPI_MCA_orte_hnp_uri=0", "ompi"),
        ("OMPI_COMM_WORLD_SIZE=2", "mpi4py"),
    ],
)
def test_the_launcher_is_named(launch, variables, method):
    assert launch(variables) == (method and {"cluster_detection_method": method})
    assert distributed.is_writer()


def test_our_variables_come_first_and_loopback_stays_private(launch):
    assert launch(f"{SRUN} {OWN} JAXNETS_PROCESS_ID=1") == {
        "coordinator_address": "127.0.0.1:1234",
        "coordinator_bind_address": "127.0.0.1:1234",
        "num_processes": 2,
        "process_id": 1,
        "cluster_detection_method": "deactivate",
    }


@pytest.mark.parametrize(
    ("variables", "message"),
    [
        (OWN, "JAXNETS_PROCESS_ID=''"),
        (f"{OWN} JAXNETS_PROCESS_ID=2", "an id below it"),
        (f"{OWN} JAXNETS_PROCESS_ID=0 JAXNETS_COORDINATOR=localhost", "host:port"),
        ("PMI_SIZE=2", "needs mpi4py"),
    ],
)
def test_mistakes(launch, variables, message):
    with pytest.raises(ValueError, match=message):
        launch(variables, mpi4py=False)
