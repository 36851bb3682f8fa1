"""Timing commands in subprocesses. This module has few imports, since a child inherits its parent's peak memory."""

import argparse
import json
import os
import platform
import resource
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

BENCHMARKS_DIRECTORY = Path(__file__).resolve().parent
_CLOCK_VARIABLE = "BENCHMARK_CLOCK"


def read_clock() -> float:
    """Return wall time or, with `--clock cpu`, the CPU time of this process and its children, in seconds."""
    if os.environ.get(_CLOCK_VARIABLE) != "cpu":
        return time.perf_counter()
    children = resource.getrusage(resource.RUSAGE_CHILDREN)
    return time.process_time() + children.ru_utime + children.ru_stime


@contextmanager
def record_seconds(measurements: dict[str, Any], name: str) -> Iterator[None]:
    start_time = read_clock()
    yield
    measurements[name] = read_clock() - start_time


@dataclass(frozen=True)
class TimedProcess:
    seconds: float
    peak_gb: float  # the maximum resident set size of the process or of any child
    written_mb: float
    stdout: str

    @property
    def measurements(self) -> dict[str, Any]:
        """The JSON object on the last line of stdout."""
        return json.loads(self.stdout.splitlines()[-1])


def time_command(directory: Path, *command: object, exit_code: int = 0) -> TimedProcess:
    with tempfile.TemporaryFile("w+") as stdout, tempfile.TemporaryFile("w+") as stderr:
        start_time = read_clock()
        process = subprocess.Popen(list(map(str, command)), cwd=directory, stdout=stdout, stderr=stderr)
        _, status, usage = os.wait4(process.pid, 0)
        seconds, process.returncode = read_clock() - start_time, os.waitstatus_to_exitcode(status)
        stdout.seek(0)
        stderr.seek(0)
        if process.returncode != exit_code:
            raise RuntimeError(f"{process.args} failed:\n{stdout.read()[-2000:]}{stderr.read()[-3000:]}")
        peak_gb = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e9
        return TimedProcess(seconds, peak_gb, usage.ru_oublock * 512 / 1e6, stdout.read())


def time_autoseg(directory: Path, *arguments: object) -> TimedProcess:
    return time_command(directory, sys.executable, "-m", "autoseg", *arguments)


def create_parser(description: str, rows: list[str]) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rows", nargs="+", choices=rows, default=rows)
    parser.add_argument("--scale", type=float, default=1.0, help="input size factor; use less than 1 for a smoke test")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--clock", choices=["wall", "cpu"], default="wall", help="use cpu on a loaded machine")
    parser.add_argument("--workdir", type=Path, help="keep the generated files in this directory, and reuse them")
    parser.add_argument("--json", type=Path, help="write all measurements to this file")
    return parser


@contextmanager
def prepare_benchmark_directory(options: argparse.Namespace) -> Iterator[Path]:
    """Yield the working directory, and set the environment and CPU affinity of this process and its children."""
    os.environ.update({_CLOCK_VARIABLE: options.clock, "OMP_NUM_THREADS": str(options.threads)})
    os.environ["PYTHONPATH"] = os.pathsep.join(map(str, [BENCHMARKS_DIRECTORY, BENCHMARKS_DIRECTORY.parent]))
    for name in ("AUTOSEG_WORKDIR", "PYTHONDONTWRITEBYTECODE"):  # timings must not include bytecode compilation
        os.environ.pop(name, None)
    if hasattr(os, "sched_setaffinity") and options.clock == "wall":
        os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[: options.threads])
    with tempfile.TemporaryDirectory() as temporary_directory:
        directory = (options.workdir or Path(temporary_directory)).resolve() / f"scale{options.scale:g}"
        directory.mkdir(parents=True, exist_ok=True)
        yield directory


def report_results(options: argparse.Namespace, table: list[dict[str, str]], details: dict[str, Any]) -> None:
    """Print `table` as Markdown, and write the `--json` file."""
    if options.json:
        settings = {name: str(value) for name, value in vars(options).items()}
        content = {"machine": platform.platform(), "settings": settings, "table": table, "details": details}
        options.json.write_text(json.dumps(content, indent=2, ensure_ascii=False) + "\n", encoding="utf-8")
    if table:
        print(f"| {' | '.join(table[0])} |\n|{'---|' * len(table[0])}")
        print("\n".join(f"| {' | '.join(row.values())} |" for row in table))
