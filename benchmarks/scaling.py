"""Time each command at a typical input size and at ten times that, to detect superlinear time, memory or writes.

python benchmarks/scaling.py [--interface cli|api] [--rows cases structures labels pixels scans patients]
"""

import shutil
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from timing import TimedProcess, create_parser, prepare_benchmark_directory, report_results, time_autoseg, time_command

# The large size of each row. The row's name is its unit.
LARGE_SIZES = {"cases": 2000, "structures": 100, "labels": 1000, "pixels": 10_000**2, "scans": 500, "patients": 600}
# The arguments of each command, in Python and on the command line.
ARGUMENTS: dict[str, tuple[str, str]] = {
    "plan": ("'Data', budget='{1}', profile='laptop'", "Data --budget {1} --profile laptop"),
    "train": ("'Data', '{0}', 'fold0', steps=60", "Data {0} fold0 --steps 60"),
    "predict": ("'imagesTs', 'out'", "-i imagesTs -o out"),
    "evaluate": ("'out', 'labelsTs'", "-p out -r labelsTs"),
    "report": ("'Data'", "Data"),
    "status": ("", ""),
    "import": ("'export', 'Data'", "export Data"),
}
TIMED_COMMANDS = {
    "cases": ["plan", "train", "report", "status"],
    "structures": ["plan", "train", "predict", "evaluate", "report"],
    "labels": ["plan"],
    "patients": ["import"],
    "pixels": ["predict", "evaluate"],
    "scans": ["predict", "evaluate"],
}


def needs_trained_model(row: str) -> bool:
    return "predict" in TIMED_COMMANDS[row] and "train" not in TIMED_COMMANDS[row]


def format_run(run: TimedProcess) -> str:
    return f"{run.seconds:.1f} s, {run.peak_gb:.2f} GB, {run.written_mb:.1f} MB written"


def time_row(
    directory: Path, row: str, size: int, interface: str, trained_workdir: Path | None
) -> Iterator[tuple[str, TimedProcess]]:
    """`trained_workdir` supplies the model, for rows that do not time training."""
    shutil.rmtree(directory, ignore_errors=True)
    directory.mkdir(parents=True)
    time_command(directory, sys.executable, "-m", "speed_steps.generate_blobs", row, size)
    commands = TIMED_COMMANDS[row]
    if trained_workdir:
        shutil.copytree(trained_workdir, directory / "autoseg_work")
    elif needs_trained_model(row):
        commands = ["plan", "train", *commands]
    configuration, budget = "2d" if row == "pixels" else "3d", "1h" if row == "labels" else "90s"
    for command in commands:
        api_arguments, cli_arguments = (text.format(configuration, budget) for text in ARGUMENTS[command])
        if interface == "api":
            script = f"import autoseg; autoseg.{'import_dicom' if command == 'import' else command}({api_arguments})"
            yield command, time_command(directory, sys.executable, "-c", script)
        else:
            yield command, time_autoseg(directory, command, *cli_arguments.split())


def main() -> None:
    parser = create_parser(__doc__, list(LARGE_SIZES))
    parser.add_argument("--interface", choices=["cli", "api"], default="cli")
    options = parser.parse_args()
    table: list[dict[str, Any]] = []
    with prepare_benchmark_directory(options) as directory:
        for row in options.rows:
            size = max(1, round(LARGE_SIZES[row] * options.scale / 10))
            small_runs = dict(time_row(directory / row / "small", row, size, options.interface, None))
            trained_workdir = directory / row / "small/autoseg_work" if needs_trained_model(row) else None
            for command, large in time_row(
                directory / row / "large", row, 10 * size, options.interface, trained_workdir
            ):
                small = small_runs[command]
                table.append(
                    {
                        "Workload": f"`{command}`, {10 * size:,} {row}",
                        "10% size": format_run(small),
                        "Full size": format_run(large),
                        "Ratio": f"{large.seconds / small.seconds:.1f}×, {large.peak_gb / small.peak_gb:.1f}×",
                    }
                )
                print(*table[-1].values(), sep="; ", file=sys.stderr, flush=True)
    report_results(options, table, {})


if __name__ == "__main__":
    main()
