"""Joins the processes of one job, so that `fit` trains on all their devices."""

import importlib.util
import os
from typing import Any

import jax

from jaxnets._errors import InputError

__all__ = ["initialize", "is_writer"]

_VARIABLES = "JAXNETS_COORDINATOR", "JAXNETS_PROCESSES", "JAXNETS_PROCESS_ID"
_LOOPBACK = "localhost", "127.0.0.1", "[::1]"


def initialize() -> None:
    """Joins this process to the others of its job. Call it before any other use of JAX.

    In a lone process, or when called a second time, it does nothing.

    It joins the processes in which `JAXNETS_COORDINATOR` (process 0's `host:port`),
    `JAXNETS_PROCESSES` and `JAXNETS_PROCESS_ID` are set, or else the tasks of `srun` or `mpirun`.
    """
    if jax.distributed.is_initialized():
        return
    named = any(os.environ.get(name) for name in _VARIABLES)
    if options := _from_variables() if named else _from_launcher():
        # That service would swallow SIGTERM, on which `fit` saves and other code should end.
        jax.config.update("jax_enable_preemption_service", False)
        jax.distributed.initialize(**options)


def is_writer() -> bool:
    """Whether this process is the one to write files and print results: process 0."""
    return not jax.distributed.is_initialized() or jax.process_index() == 0


def _from_variables() -> dict[str, Any]:
    address, count, number = values = [os.environ.get(name, "") for name in _VARIABLES]
    host, _, port = address.rpartition(":")
    if not (host and all(map(str.isdecimal, (port, count, number))) and int(number) < int(count)):
        given = " ".join(f"{n}={value!r}" for n, value in zip(_VARIABLES, values, strict=True))
        raise InputError(
            f"expected host:port, a count and an id below it, got {given}; set all three or none"
        )
    if int(count) == 1:
        return {}
    return {
        "coordinator_address": address,
        # JAX would listen on every interface.
        "coordinator_bind_address": address if host in _LOOPBACK else None,
        "num_processes": int(count),
        "process_id": int(number),
        "cluster_detection_method": "deactivate",
    }


def _count(*names: str) -> int:
    values = (os.environ.get(name, "") for name in names)
    return next((int(value) for value in values if value.isdecimal()), 0)


def _from_launcher() -> dict[str, Any]:
    """Detects Slurm or MPI and names it to JAX, whose own search would query cloud metadata."""
    # A batch script has SLURM_NTASKS too, but only what srun starts has a step.
    in_step = "SLURM_STEP_NODELIST" in os.environ
    tasks = _count("SLURM_STEP_NUM_TASKS", "SLURM_NTASKS") if in_step else 0
    ranks = _count("OMPI_COMM_WORLD_SIZE", "PMI_SIZE")
    if (ranks or tasks) < 2:
        return {}
    if "OMPI_MCA_orte_hnp_uri" in os.environ:  # Open MPI up to version 4
        return {"cluster_detection_method": "ompi"}
    if ranks in (0, tasks) and "OMPI_COMM_WORLD_SIZE" not in os.environ:  # srun may set PMI_SIZE
        return {"cluster_detection_method": "slurm"}
    if importlib.util.find_spec("mpi4py") is None:
        raise InputError(
            f"joining the {ranks} processes of this MPI needs mpi4py; install it, or set "
            + ", ".join(_VARIABLES)
        )
    return {"cluster_detection_method": "mpi4py"}
