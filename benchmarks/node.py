"""The DICOM node: kills, four concurrent senders, receiving against storescp, and latency against a Predictor.

    python -m benchmarks.node

It needs DCMTK, and runs in a network namespace that has only loopback. The model is tiny and untrained, so the rows
measure the node and not the network.
"""

import os
import shutil
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import Any

import psutil

from autoseg import Predictor
from autoseg.serving.status import read_node_statuses
from benchmarks.timing import create_parser, prepare_benchmark_directory, report_results
from tests.io.dicom.builders import SyntheticSeries
from tests.serving import peers
from tests.serving.fixtures import write_config, write_model, write_series
from tests.serving.kills import fork_node, run_kill_trial
from tests.waiting import wait_until

_ISOLATED_VARIABLE = "BENCHMARK_NETWORK_IS_ISOLATED"
_REPEAT_COUNT = 3


@contextmanager
def run_storescp(directory: Path) -> Iterator[int]:
    directory.mkdir()
    with peers.reserve_port() as port, peers.run_process([peers.STORESCP, "-od", directory, port]):
        wait_until(lambda: peers.is_listening(port))
        yield port
    shutil.rmtree(directory)


@contextmanager
def run_node(directory: Path, settle_seconds: float, spacing: tuple[int, ...] = (2, 1, 1)) -> Iterator[tuple[int, int]]:
    """Yield the port and the process ID of a node that delivers to storescp."""
    write_model(directory / "model.safetensors", spacing=spacing)
    with peers.reserve_port() as port, run_storescp(directory / "delivered") as destination_port:
        write_config(directory, port, destination_port, {"settle_seconds": settle_seconds})
        with fork_node(directory, port) as process:
            wait_until((directory / "work/node.node/monitoring.html").exists)
            yield port, process.pid
    shutil.rmtree(directory / "work")


def write_ct(directory: Path, slice_count: int) -> Path:
    SyntheticSeries(size=(512, 512), heights=tuple(range(0, 2 * slice_count, 2))).write(directory)
    return directory


def read_cpu_seconds(process_id: int) -> float:
    cpu_times = psutil.Process(process_id).cpu_times()
    return cpu_times.user + cpu_times.system


def time_storescu(port: int, directory: Path) -> float:
    start_time = time.perf_counter()
    subprocess.run(peers.build_storescu_command(port, directory), check=True)
    return time.perf_counter() - start_time


def measure_kills(directory: Path, scale: float) -> dict[str, Any]:
    kill_count = round(50 * scale)
    return {"kill_count": kill_count, **asdict(run_kill_trial(directory, kill_count))}


def measure_load(directory: Path, scale: float) -> dict[str, Any]:
    series_count = round(200 * scale)
    for index in range(series_count):
        write_series(directory / f"sender{index % 4}", patient=f"P{index}", frame=f"1.2.{index}")
    resident_mb = []
    os.environ["TCP_NODELAY"] = "1"
    with run_node(directory, 2) as (port, process_id), ExitStack() as stack:
        start_time = time.perf_counter()
        commands = [peers.build_storescu_command(port, path) for path in directory.glob("sender*")]
        senders = [stack.enter_context(peers.run_process(command)) for command in commands]
        while any(sender.poll() is None for sender in senders) or not peers.is_node_idle(directory / "work"):
            resident_mb.append(psutil.Process(process_id).memory_info().rss / 1e6)
            if len(list((directory / "delivered").iterdir())) < series_count / 10:
                early_mb = max(resident_mb)
            time.sleep(0.2)
        return {
            "series_count": series_count,
            "delivered_count": len(list((directory / "delivered").iterdir())),
            "seconds": time.perf_counter() - start_time,
            "peak_mb_at_10_percent": early_mb,
            "peak_mb": max(resident_mb),
        }


def measure_receiving(directory: Path, scale: float) -> dict[str, Any]:
    """DCMTK uses Nagle's algorithm unless TCP_NODELAY is 1, which changes its time several-fold."""
    series_directory, results = write_ct(directory / "in", round(100 * scale)), {}
    for setting, label in (("0", "default"), ("1", "no_delay")):
        os.environ["TCP_NODELAY"] = setting
        seconds: dict[str, list[float]] = {"storescp": [], "node": []}
        for _ in range(_REPEAT_COUNT):
            with run_storescp(directory / "reference") as port:
                seconds["storescp"].append(time_storescu(port, series_directory))
            with run_node(directory, 1000) as (port, _):
                seconds["node"].append(time_storescu(port, series_directory))
        results |= {f"{label}_{name}_seconds": statistics.median(values) for name, values in seconds.items()}
    return results


def measure_latency(directory: Path, scale: float) -> dict[str, Any]:
    """Both sides read a CT, predict and write an RTSTRUCT. The first repetition includes one-time set-up."""
    seconds: dict[str, list[float]] = {"predictor": [], "node": [], "predictor_cpu": [], "node_cpu": []}
    os.environ["TCP_NODELAY"] = "1"
    with run_node(directory, 0.5, spacing=(16, 16, 16)) as (port, process_id):
        predictor = Predictor(directory / "model.safetensors", device="cpu")
        for index in range(_REPEAT_COUNT):
            series_directory = write_ct(directory / f"in{index}", round(100 * scale))
            time_storescu(port, series_directory)
            start_cpu_seconds = read_cpu_seconds(process_id)
            wait_until(lambda: peers.is_node_idle(directory / "work"))
            seconds["node_cpu"].append(read_cpu_seconds(process_id) - start_cpu_seconds)
            job = read_node_statuses(directory / "work")[0].jobs[-1]
            seconds["node"].append(job.delivered_time - job.completed_time)
            start_time, start_cpu_seconds = time.perf_counter(), time.process_time()
            predictor.predict(series_directory).save(directory / f"{index}.dcm", format="rtstruct")
            seconds["predictor"].append(time.perf_counter() - start_time)
            seconds["predictor_cpu"].append(time.process_time() - start_cpu_seconds)
    differences = [node - reference for node, reference in zip(seconds["node"], seconds["predictor"], strict=True)]
    medians = {f"{name}_seconds": statistics.median(values) for name, values in seconds.items()}
    return medians | {"max_extra_seconds": max(differences)}


ROWS = {"kills": measure_kills, "load": measure_load, "receiving": measure_receiving, "latency": measure_latency}


def main() -> None:
    options = create_parser(__doc__, list(ROWS)).parse_args()
    if not os.environ.get(_ISOLATED_VARIABLE):
        command = [*peers.LOOPBACK_ONLY_PREFIX, *sys.orig_argv]
        os.execvpe(command[0], command, os.environ | {_ISOLATED_VARIABLE: "1"})
    details = {}
    with prepare_benchmark_directory(options) as root:
        for row in options.rows:
            shutil.rmtree(root / row, ignore_errors=True)
            (root / row).mkdir()
            details[row] = ROWS[row](root / row, options.scale)
    table = [
        {"Row": row, "Quantity": name, "Value": f"{value:.3g}"}
        for row, values in details.items()
        for name, value in values.items()
    ]
    report_results(options, table, details)


if __name__ == "__main__":
    main()
