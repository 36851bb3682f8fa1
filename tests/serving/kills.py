"""Kills a node at random moments while series arrive. The test and the benchmark differ in the number of kills."""

import multiprocessing
import random
import threading
import time
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass

import pydicom

from autoseg.serving.node import Node
from tests.serving.fixtures import get_contours, get_referenced_series, write_config, write_model, write_series
from tests.serving.peers import is_listening, is_node_idle, open_association, reserve_port, run_destination
from tests.waiting import wait_until

_SETTLE_SECONDS = 0.3
_RESPONSE_DELAY_SECONDS = 0.1  # lets kills fall between a delivery and its commit


@dataclass(frozen=True)
class KillResult:
    series_count: int
    lost_count: int  # series whose last delivery is absent or lacks slices
    duplicated_count: int  # series that were delivered under several UIDs
    repeated_count: int  # deliveries that repeated a UID
    flagged_count: int
    distinct_contour_count: int  # all series have the same voxels


def serve_directory(directory):
    Node(directory / "node.toml", directory / "work", "cpu").run()


@contextmanager
def fork_node(directory, port):
    """Yield a listening node, and kill it with SIGKILL. The fork server saves each node its imports."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([__name__, "autoseg.io.dicom.rtstruct_writer"])
    process = context.Process(target=serve_directory, args=(directory,))
    process.start()
    try:
        wait_until(lambda: is_listening(port) or not process.is_alive())
        assert process.is_alive()
        yield process
    finally:
        process.kill()
        process.join()


def run_kill_trial(directory, kill_count, seed=0):
    rng, stop_event = random.Random(seed), threading.Event()
    write_model(directory / "model.safetensors")
    with (
        reserve_port() as port,
        reserve_port() as destination_port,
        run_destination(destination_port, lambda: time.sleep(_RESPONSE_DELAY_SECONDS) or 0) as deliveries,
        ThreadPoolExecutor(1) as pool,
    ):
        write_config(directory, port, destination_port, {"settle_seconds": _SETTLE_SECONDS})
        sending = pool.submit(_send_series, directory / "in", port, stop_event)
        try:
            for _ in range(kill_count):
                with fork_node(directory, port):
                    time.sleep(rng.uniform(0, 1.5))
        finally:
            stop_event.set()
        with fork_node(directory, port):
            all_series = sending.result()
            wait_until(lambda: is_node_idle(directory / "work"))
    deliveries_by_series = defaultdict(list)
    for delivery in deliveries:
        deliveries_by_series[get_referenced_series(delivery).SeriesInstanceUID].append(delivery)
    groups = [deliveries_by_series[series.series_uid] for series in all_series]
    return KillResult(
        len(all_series),
        sum(
            not group or len(get_referenced_series(group[-1]).ContourImageSequence) != len(series.files)
            for series, group in zip(all_series, groups, strict=True)
        ),
        sum(len({delivery.SOPInstanceUID for delivery in group}) > 1 for group in groups),
        len(deliveries) - len({delivery.SOPInstanceUID for delivery in deliveries}),
        sum("interrupted" in group[-1].StructureSetDescription for group in groups if group),
        len({str(get_contours(delivery)) for delivery in deliveries}),
    )


def _send_series(directory, port, stop_event):
    """Never send an acknowledged instance again, so that one that was not stored stays lost."""
    all_series = []
    while not all_series or not stop_event.wait(0.3):
        all_series.append(write_series(directory, frame=f"1.2.{len(all_series)}"))
        datasets = list(map(pydicom.dcmread, all_series[-1].files))
        wait_until(lambda datasets=datasets: _send_remaining(port, datasets))
    return all_series


def _send_remaining(port, datasets):
    with suppress(RuntimeError, OSError), open_association(port, datasets) as association:
        association.dimse_timeout = association.acse_timeout = 5
        while datasets and association.send_c_store(datasets[0]).get("Status") == 0:
            datasets.pop(0)
    return not datasets
