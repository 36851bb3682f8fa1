"""Time one fold against its budget, and training beside one busy program per core.

python benchmarks/budget.py DATA/Task04_Hippocampus DATA/Task01_HNC --budget 1min
"""

import shutil
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

from timing import create_parser, prepare_benchmark_directory, report_results, time_autoseg

from autoseg.core.formatting import parse_seconds
from autoseg.schemas.task import CURVE_FILE, TrainingProgress

_CONTENTION_STEP_COUNT = 60


def measure_training_seconds(task_directory: Path, busy_program_count: int) -> float:
    """Exclude start-up and validation. The busy programs get their own sessions, as unrelated programs have."""
    for fold_directory in task_directory.glob("*/full"):
        shutil.rmtree(fold_directory)
    with ExitStack() as stack:
        for _ in range(busy_program_count):
            process = subprocess.Popen([sys.executable, "-c", "while True: pass"], start_new_session=True)
            stack.enter_context(process)
            stack.callback(process.kill)
        time_autoseg(task_directory.parent, "train", task_directory, "full", "--steps", _CONTENTION_STEP_COUNT)
    (curve_path,) = task_directory.glob(f"*/full/{CURVE_FILE}")
    return TrainingProgress.load(curve_path).curve[-1].seconds


def main() -> None:
    parser = create_parser(__doc__, ["budget", "contention"])
    parser.add_argument("datasets", type=Path, nargs="+", help="contention is measured on the first")
    parser.add_argument("--budget", default="1min")
    options, table = parser.parse_args(), []

    def add_row(work: str, seconds: float, reference_seconds: float) -> None:
        ratio = f"{seconds / reference_seconds:.2f}"
        table.append(
            {"Work": work, "Time": f"{seconds:.1f} s", "Reference": f"{reference_seconds:.1f} s", "Ratio": ratio}
        )

    with prepare_benchmark_directory(options) as directory:
        for index, dataset in enumerate(options.datasets):
            time_autoseg(directory, "plan", dataset.resolve(), "--budget", options.budget)
            task_directory = directory / "autoseg_work" / dataset.name
            if "budget" in options.rows:
                seconds = time_autoseg(directory, "train", task_directory, "fold0").seconds
                add_row(f"{dataset.name}, fold 0", seconds, parse_seconds(options.budget))
            if "contention" in options.rows and index == 0:
                idle, busy = (measure_training_seconds(task_directory, count) for count in (0, options.threads))
                add_row(f"Training beside {options.threads} busy programs", busy, idle)
    report_results(options, table, {})


if __name__ == "__main__":
    main()
