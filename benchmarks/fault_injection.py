"""Kill plan, train, select and predict at random times, rerun them, and compare with an uninterrupted run.

    python benchmarks/fault_injection.py --fault-count 200

Commands are forked from this process after it has imported their libraries, so that the signals arrive after start-up.
"""

import argparse
import faulthandler
import gzip
import importlib
import json
import os
import random
import re
import shutil
import signal
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

import numpy as np
import safetensors.numpy
from PIL import Image

from autoseg.cli.main import main as autoseg_main
from autoseg.io.phantoms import write_phantom_dataset
from autoseg.training import trainer

COMMANDS = [
    "plan ../Phantoms --budget 30s --profile laptop",
    "train Phantoms 3d cv --steps 12",
    "select Phantoms",
    "predict -i ../Phantoms/imagesTs -o out --probabilities",
]
PRELOADED_MODULES = [
    *(f"autoseg.api.{name}" for name in ("plan", "train", "select", "predict")),
    "matplotlib.backends.backend_agg",
    "sklearn.model_selection",
    "torch._dynamo",
]
# A command that runs for longer is blocked. It prints the stack of each thread and fails.
HANG_TIMEOUT_SECONDS = 180
# Each raises if the file is truncated.
VALIDATORS = {
    ".json": lambda path: json.loads(path.read_bytes()),
    ".gz": lambda path: gzip.decompress(path.read_bytes()),
    ".npy": np.load,
    ".npz": lambda path: dict(np.load(path)),
    ".png": lambda path: Image.open(path).load(),
    ".safetensors": safetensors.numpy.load_file,
    ".csv": lambda path: path.read_bytes().index(b"\n", path.stat().st_size - 1),
    ".html": lambda path: path.read_bytes().index(b"</html>"),
}


def run_command(
    command: str, directory: Path, timeout_seconds: float = float("inf"), signal_number: int = signal.SIGKILL
) -> bool:
    """Send the signal after `timeout_seconds`. Return whether the command finished before that."""
    log_path = directory.parent / "log.txt"
    if (child_pid := os.fork()) == 0:
        exit_status = 1
        try:
            os.chdir(directory)
            for descriptor in (1, 2):
                os.dup2(os.open(log_path, os.O_WRONLY | os.O_CREAT | os.O_APPEND), descriptor)
            faulthandler.dump_traceback_later(HANG_TIMEOUT_SECONDS, exit=True)
            signal.signal(signal.SIGINT, signal.default_int_handler)
            sys.argv = ["autoseg", *command.split()]
            autoseg_main()
        except SystemExit as system_exit:
            exit_status = int(system_exit.code or 0)
        except BaseException:
            sys.excepthook(*sys.exc_info())
        finally:
            os._exit(exit_status)
    deadline = time.monotonic() + timeout_seconds
    while not (wait_result := os.waitpid(child_pid, os.WNOHANG))[0]:
        if time.monotonic() > deadline:
            os.kill(child_pid, signal_number)
            os.waitpid(child_pid, 0)
            if time.monotonic() > deadline + HANG_TIMEOUT_SECONDS / 2:
                sys.exit(f"`autoseg {command}` did not stop on signal {signal_number}:\n{log_path.read_text()[-9000:]}")
            return False
        time.sleep(0.002)
    if wait_result[1]:
        sys.exit(f"`autoseg {command}` failed:\n{log_path.read_text()[-9000:]}")
    return True


def list_output_files(directory: Path) -> list[Path]:
    paths = [path for path in directory.rglob("[!.]*") if path.is_file()]
    return [path for path in paths if not any(part.startswith(".discarded") for part in path.parts)]


def read_outputs(directory: Path) -> dict[Path, bytes]:
    """Excludes the training curve, which contains elapsed times, and the report's creation time."""
    paths = [path for path in list_output_files(directory) if path.stem != "curve"]
    return {path.relative_to(directory): re.sub(rb"<time>[^<]*</time>", b"", path.read_bytes()) for path in paths}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--fault-count", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    for module_name in PRELOADED_MODULES:
        importlib.import_module(module_name)
    trainer.CHECKPOINT_INTERVAL_SECONDS = 0
    rng, fault_counts, run_count = random.Random(options.seed), Counter[str](), 0
    with tempfile.TemporaryDirectory() as root:
        baseline_directory, interrupted_directory = Path(root, "baseline"), Path(root, "interrupted")
        write_phantom_dataset(Path(root, "Phantoms"), training_case_count=2, test_case_count=4)
        baseline_directory.mkdir()
        seconds = {}
        for command in COMMANDS:
            start_time = time.monotonic()
            run_command(command, baseline_directory)
            seconds[command] = time.monotonic() - start_time
        expected_outputs = read_outputs(baseline_directory)
        while fault_counts.total() < options.fault_count or len(fault_counts) < len(COMMANDS):
            interrupted_directory.mkdir()
            for command in COMMANDS:
                for attempt_index in range(min(8, options.fault_count // len(COMMANDS))):
                    signal_number = rng.choice([signal.SIGKILL, signal.SIGKILL, signal.SIGTERM, signal.SIGINT])
                    timeout_seconds = rng.uniform(0.02, 0.9) * seconds[command]
                    start_time = time.monotonic()
                    if run_command(command, interrupted_directory, timeout_seconds, signal_number):
                        if attempt_index == 0:  # after a slow baseline run, no signal would arrive in time
                            seconds[command] = time.monotonic() - start_time
                        break
                    fault_counts[command.split()[0]] += 1
                    for path in list_output_files(interrupted_directory):
                        VALIDATORS[path.suffix](path)
                run_command(command, interrupted_directory)
            if mismatches := {
                path for path, _ in expected_outputs.items() ^ read_outputs(interrupted_directory).items()
            }:
                sys.exit(f"These files differ from the uninterrupted run: {', '.join(map(str, sorted(mismatches)))}")
            run_count += 1
            shutil.rmtree(interrupted_directory)
        print(
            f"{fault_counts.total()} faults {dict(fault_counts)} in {run_count} runs; "
            f"every run produced the same {len(expected_outputs)} files."
        )


if __name__ == "__main__":
    main()
