"""Real processes: killed, told to end, and joined on loopback."""

import contextlib
import signal
import socket
import subprocess
import sys
import time

import pytest

import jaxnets as jn
from jaxnets._runs import UNFINISHED
from tests.support import environment
from tests.training.job import assert_same, logged, result_of

pytestmark = pytest.mark.slow
LAUNCHERS = "SLURM_", "OMPI_", "PMI_", "JAXNETS_COORDINATOR", "JAXNETS_PROCESS"


@contextlib.contextmanager
def started(folder, *fault, **variables):
    kept = {
        name: value
        for name, value in environment(folder.parent, JAX_PLATFORMS="cpu").items()
        if not name.startswith(LAUNCHERS) and not name.lower().endswith("_proxy")
    }
    kept["JAX_COMPILATION_CACHE_DIR"] = str(folder.parent / "compiled")  # for the next process
    kept["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0"
    command = [sys.executable, "-m", "tests.training.job", folder, *fault]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, env=kept | variables, cwd=folder.parent, **pipes) as process:
        try:
            yield process
        finally:
            process.kill()


def finish(process):
    out, err = process.communicate(timeout=120)
    return process.returncode, out, err


def pair(folders, faults=((), ()), **variables):
    """The exit status, output and errors of two processes that train together."""
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        shared = {
            "JAXNETS_COORDINATOR": f"127.0.0.1:{free.getsockname()[1]}",
            "JAXNETS_PROCESSES": "2",
            **variables,
            "JAX_ENABLE_COMPILATION_CACHE": "false",  # it can hang Gloo; see docs/training.md
        }
    with (
        started(folders[0], *faults[0], **shared, JAXNETS_PROCESS_ID="0") as first,
        started(folders[1], *faults[1], **shared, JAXNETS_PROCESS_ID="1") as second,
    ):
        return finish(first), finish(second)


def test_killing_a_run_changes_nothing(tmp_path, unbroken):
    folder, (expected, whole) = tmp_path / "run", unbroken
    with started(folder, "saving", "6") as process:
        assert finish(process)[0] == -signal.SIGKILL
    assert len(list(folder.glob(".*.partial"))) == 1
    with started(folder) as process:  # which saves at every step, so this lands anywhere
        while (folder / "metrics.jsonl").read_text().count("\n") < 20:
            assert process.poll() is None, finish(process)
            time.sleep(0.002)
        process.kill()
        assert finish(process)[0] == -signal.SIGKILL
    with started(folder) as process:
        status, _, err = finish(process)
    assert status == 0, err
    assert "Resuming" in err
    assert_same(result_of(folder), expected)
    assert logged(folder) == expected.history
    assert sorted(path.name for path in folder.iterdir()) == list(UNFINISHED)
    last = [jn.load(f / "checkpoint.safetensors").params["0"]["table"] for f in (folder, whole)]
    assert last[0].tobytes() == last[1].tobytes()


def test_two_processes_stop_together_and_resume_to_the_result_of_one_device(tmp_path, unbroken):
    folder = tmp_path / "run"
    first, second = pair([folder] * 2, [(), ("SIGTERM", "9")])  # not the one that writes
    assert "Saved step" in first[2], first
    assert all(err.rstrip().endswith("KeyboardInterrupt") for _, _, err in (first, second))

    for status, _, err in pair([folder, tmp_path / "elsewhere"]):
        assert status == 1
        assert "a file system that they share" in err
    assert not (tmp_path / "elsewhere").exists()

    first, second = pair([folder] * 2)
    assert (first[0], second[0]) == (0, 0), (first, second)
    assert "devices=2 writer=True" in first[1]
    assert "devices=2 writer=False" in second[1]
    assert "Training [" in first[2]
    assert "Training [" not in second[2]
    assert_same(result_of(folder, 1), result_of(folder, 0))
    assert_same(result_of(folder), unbroken[0], 1e-4)
    assert logged(folder) == result_of(folder).history


def test_two_processes_write_their_own_shards_and_others_resume_from_them(tmp_path, unbroken):
    folder, two_each = tmp_path / "run", {"JAX_NUM_CPU_DEVICES": "2"}
    first, second = pair([folder] * 2, [(), ("no room", "40")], SHARDING="fsdp tensor", **two_each)
    assert "another process of this run has failed" in first[2], first
    assert "OSError" in second[2], second
    assert "is kept" in second[2]
    [shards] = folder.glob("checkpoint.shards.*")
    assert len(list(shards.glob("ocdbt.process_*"))) == 2

    with started(folder, "saving", "5", SHARDING="fsdp", **two_each) as process:
        assert finish(process)[0] == -signal.SIGKILL
    assert len(list(folder.glob("checkpoint.shards.*"))) == 2

    first, second = pair([folder] * 2, SHARDING="fsdp")
    assert (first[0], second[0]) == (0, 0), (first, second)
    assert "Resuming" in first[2]
    assert_same(result_of(folder, 1), result_of(folder, 0))
    assert_same(result_of(folder), unbroken[0], 1e-4)
    assert len(list(folder.glob("checkpoint.shards.*"))) == 1


def test_a_failure_of_the_writer_ends_the_other_process(tmp_path):
    (tmp_path / "file").touch()
    first, second = pair([tmp_path / "file"] * 2)
    assert (first[0], second[0]) == (1, 1)
    assert "FileExistsError" in first[2]
    assert "another process of this run has failed" in second[2]
