import json
import logging
import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from threading import Event

import psutil
import pytest
import torch

import autoseg
from autoseg import AutosegError, InputError
from autoseg.core.errors import StoppedError
from autoseg.cross_validation.process_pool import run_in_processes
from autoseg.cross_validation.scheduler import build_fold_runs, train_folds
from autoseg.io.phantoms import write_phantom_dataset
from autoseg.planning.task_context import open_task
from autoseg.workspace.paths import FoldDirectory
from tests.support import copy_task, plan_small_task
from tests.waiting import wait_until

posix_only = pytest.mark.skipif(sys.platform == "win32", reason="sends signals")
UNREACHABLE_STEP_COUNT = 10**6
CPU = torch.device("cpu")


@pytest.fixture(scope="module")
def three_fold_task(build_once):
    def plan_task(directory):
        write_phantom_dataset(directory / "Three", 3, 0)
        plan_small_task(directory / "Three", directory / "work", steps=2)

    return build_once("three_folds", plan_task) / "work" / "Three"


@pytest.fixture
def task(three_fold_task, tmp_path):
    return copy_task(three_fold_task, tmp_path / "work")


def find_workers(parent_pid=None):
    workers = []
    for child in psutil.Process(parent_pid).children(recursive=True):
        with suppress(psutil.NoSuchProcess):
            if any(argument.startswith("autoseg 3d fold") for argument in child.cmdline()):
                workers.append(child)
    return workers


def wait_for_workers(worker_count, parent_pid=None):
    return wait_until(lambda: len(workers := find_workers(parent_pid)) == worker_count and workers)


def has_exited(process):
    with suppress(psutil.NoSuchProcess):
        return process.status() == psutil.STATUS_ZOMBIE
    return True


def test_folds_are_scheduled_on_two_devices_from_a_script_without_a_main_guard(task, tmp_path):
    script_path = tmp_path / "script.py"
    script_path.write_text(
        "import logging, sys, autoseg\n"
        "logging.basicConfig(level='INFO')\n"
        "print([fold.is_new for fold in autoseg.train(sys.argv[1], devices='cpu,cpu')])\n"
        "print([fold.is_new for fold in autoseg.train(sys.argv[1], devices='cpu,cpu')])\n"
        "autoseg.train(sys.argv[2], fold='fold2')\n"
    )
    tasks = [task, copy_task(task, tmp_path / "single_process")]
    environment = os.environ | {"OMP_NUM_THREADS": "1", "PYTHONPATH": os.pathsep.join(sys.path)}
    process = subprocess.run([sys.executable, script_path, *tasks], env=environment, capture_output=True, text=True)
    log_text = process.stderr
    assert process.stdout.splitlines() == ["[True, True, True]", "[False, False, False]"], log_text
    assert log_text.index("3d fold1 starts") < log_text.index(": Trained in") < log_text.index("3d fold2 starts")
    assert log_text.count(" starts on cpu") == 3
    assert all(line.startswith("INFO:") for line in log_text.splitlines()), log_text
    assert len({(path / "3d/fold2/model.safetensors").read_bytes() for path in tasks}) == 1


@posix_only
def test_killed_fold_is_reported_and_terminates_the_other_folds(task):
    with ThreadPoolExecutor(1) as executor:
        future = executor.submit(autoseg.train, task, steps=UNREACHABLE_STEP_COUNT, devices=["cpu", "cpu"])
        workers = wait_for_workers(2)
        next(worker for worker in workers if "autoseg 3d fold1" in worker.cmdline()).kill()
        with pytest.raises(AutosegError, match="3d fold1 was killed by SIGKILL"):
            future.result()
    assert all(map(has_exited, workers))


@posix_only
def test_killed_rank_is_reported_and_its_fold_can_be_trained_again(task, caplog, capfd):
    caplog.set_level(logging.INFO, "autoseg")
    with ThreadPoolExecutor(1) as executor:
        future = executor.submit(autoseg.train, task, fold="fold0", steps=UNREACHABLE_STEP_COUNT, devices="cpu,cpu")
        wait_until(lambda: "steps on" in caplog.text or future.done())
        workers = find_workers()
        next(worker for worker in workers if worker.environ().get("RANK") == "1").kill()
        with pytest.raises(AutosegError, match="3d fold0: Rank 1 was killed by SIGKILL"):
            future.result()
    assert len(workers) == 2
    assert all(map(has_exited, workers))

    caplog.clear()
    (fold,) = autoseg.train(task, fold="fold0", devices="cpu,cpu", overwrite=True)
    assert fold.is_new
    assert fold.summary.overall.cases == 1
    assert caplog.text.count("Trained in") == 1
    assert not find_workers()
    assert not capfd.readouterr().out


def test_stop_request_reaches_all_ranks_and_leaves_a_checkpoint(task):
    context, stop_event = open_task(task, None), Event()
    runs = build_fold_runs(context, ["3d"], ["fold0"], overwrite=False, steps=100)
    stop_event.set()
    with pytest.raises(StoppedError, match="3d fold0 was stopped at step"):
        train_folds(context, runs, [[CPU, CPU]], overwrite=False, stop_event=stop_event)
    assert FoldDirectory(task / "3d" / "fold0").checkpoint_paths
    assert not find_workers()


def test_only_rank_zero_prints_under_torchrun(task):
    torchrun = ["torch.distributed.run", "--nproc-per-node=2", "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"]
    command = [sys.executable, "-m", *torchrun, "--local-addr=127.0.0.1", "-m", "autoseg", "train", task, "--json"]
    process = subprocess.run(command, capture_output=True, text=True, timeout=600)
    assert process.returncode == 0, process.stderr
    assert process.stderr.count("Trained in") == 3, process.stderr
    assert [fold["name"] for fold in json.loads(process.stdout)] == ["3d fold0", "3d fold1", "3d fold2"]


def test_input_error_in_a_worker_keeps_its_type(task):
    folds = [FoldDirectory(task / "3d" / name) for name in ("fold0", "fold1")]
    with folds[0].acquire_lock(), folds[1].acquire_lock(), pytest.raises(InputError, match="being trained"):
        autoseg.train(task, devices="cpu,cpu")
    assert not find_workers()


def test_unexpected_exception_in_a_worker_is_reported_with_its_traceback():
    with pytest.raises(AutosegError, match=r"(?s)3d fold0: Traceback.*ZeroDivisionError"):
        run_in_processes({"3d fold0": lambda device, stop_event: 1 / 0}, [[CPU]], Event())
    assert not find_workers()


@posix_only
@pytest.mark.parametrize(("signal_name", "expected_exit_code"), [("SIGINT", 130), ("SIGTERM", 143), ("SIGKILL", -9)])
def test_no_worker_outlives_the_command(task, tmp_path, signal_name, expected_exit_code):
    (temporary_directory := tmp_path / "tmp").mkdir()
    process = subprocess.Popen(
        [
            sys.executable,
            "-m",
            "autoseg",
            "train",
            task,
            "--steps",
            str(UNREACHABLE_STEP_COUNT),
            "--devices",
            "cpu,cpu",
        ],
        env=os.environ | {"TMPDIR": str(temporary_directory)},
        stderr=subprocess.PIPE,
        text=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # a shell's background jobs ignore SIGINT
    )
    try:
        workers = wait_for_workers(2, process.pid)
    finally:
        process.send_signal(signal.Signals[signal_name])
    assert "Traceback" not in process.communicate()[1]
    assert process.returncode == expected_exit_code
    wait_until(lambda: all(map(has_exited, workers)), timeout_seconds=120)
    assert not list(temporary_directory.glob("autoseg-*"))
