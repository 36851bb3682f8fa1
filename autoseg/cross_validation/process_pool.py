"""Running folds in loky worker processes, one process per rank. `worker` holds the code that runs in them.

loky does not import `__main__` in a worker, so a notebook or a script without a `__main__` guard is not run again.
"""

import concurrent.futures
import logging
import multiprocessing.connection
import os
import signal
import sys
import tempfile
import uuid
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from threading import Event
from typing import Any

import torch
from loky import ProcessPoolExecutor
from loky.backend.context import LokyContext
from loky.backend.process import LokyProcess
from loky.process_executor import TerminatedWorkerError

from autoseg.core.errors import AutosegError
from autoseg.cross_validation.worker import WorkerCrashError, initialize_worker, run_function

logger = logging.getLogger(__name__)

# The devices that train one fold with data parallelism, in rank order.
DeviceGroup = Sequence[torch.device]

_POLL_INTERVAL_SECONDS = 0.1
_PEER_FAILURE_TIMEOUT_SECONDS = 3.0
_EXIT_TIMEOUT_SECONDS = 30.0
_MAX_OUTPUT_LINES = 30
_LOOPBACK_ADDRESS = "127.0.0.1"


def run_in_processes[Value](
    functions: Mapping[str, Callable[..., Value]], device_groups: Sequence[DeviceGroup], stop_event: Event
) -> dict[str, Value]:
    """Call each `function(device, stop_event=...)` on every rank of an idle device group, and return rank 0's values.

    The first failure kills all workers and is raised with the function's name.
    """
    pending_names, idle_groups = deque(functions), deque(device_groups[: len(functions)])
    process_count = sum(map(len, idle_groups))
    running: list[_WorkerGroup] = []
    values: dict[str, Value] = {}
    try:
        while pending_names or running:
            while pending_names and idle_groups:
                group = _WorkerGroup(pending_names.popleft(), idle_groups.popleft())
                running.append(group)
                group.start_workers(functions[group.name], process_count)
            workers = [worker for group in running for worker in group.workers]
            multiprocessing.connection.wait([worker.connection for worker in workers], _POLL_INTERVAL_SECONDS)
            for group in list(running):
                if stop_event.is_set():
                    group.request_stop()
                if group.poll_workers():
                    values[group.name] = group.workers[0].future.result()
                    group.join_workers()
                    running.remove(group)
                    idle_groups.append(group.devices)
    finally:
        for group in running:
            group.kill_workers()
    return values


def build_worker_environment(devices: DeviceGroup, process_count: int) -> dict[str, str]:
    """Restrict a worker to the GPUs in `devices` and to 1/`process_count` of this process's threads."""
    thread_count = str(max(torch.get_num_threads() // process_count, 1))
    environment = {
        "PYTHONPATH": os.pathsep.join(str(Path(entry).absolute()) for entry in sys.path),
        "PYTHONSAFEPATH": "1",
        "OMP_NUM_THREADS": thread_count,
        "MKL_NUM_THREADS": thread_count,
    }
    if sys.platform == "linux":
        environment["GLOO_SOCKET_IFNAME"] = "lo"
    if devices[0].type == "cuda":
        inherited = os.environ.get("CUDA_VISIBLE_DEVICES")
        indices = [device.index or 0 for device in devices]
        names = [inherited.split(",")[index].strip() if inherited else str(index) for index in indices]
        environment["CUDA_VISIBLE_DEVICES"] = ",".join(names)
    return environment


def format_exit_code(exit_code: int) -> str:
    if exit_code >= 0:
        return f"exited with code {exit_code}."
    signal_name = signal.Signals(-exit_code).name
    if signal_name == "SIGKILL":
        return "was killed by SIGKILL, which often means that the machine ran out of memory."
    return f"was killed by {signal_name}."


class _WorkerGroup:
    """The ranks that run one function."""

    def __init__(self, name: str, devices: DeviceGroup) -> None:
        self.name, self.devices = name, devices
        self.workers: list[_Worker] = []
        self._is_stopping = False

    def start_workers(self, function: Callable[..., object], process_count: int) -> None:
        logger.info("%s starts on %s.", self.name, " and ".join(map(str, self.devices)))
        environment, world_size = build_worker_environment(self.devices, process_count), len(self.devices)
        if world_size > 1:
            # This process takes the role of torchrun's agent: it hosts the store and sets the same variables.
            self._store = torch.distributed.TCPStore(_LOOPBACK_ADDRESS, 0, is_master=True, wait_for_workers=False)
            environment |= {
                "MASTER_ADDR": _LOOPBACK_ADDRESS,
                "MASTER_PORT": str(self._store.port),
                "WORLD_SIZE": str(world_size),
                "LOCAL_WORLD_SIZE": str(world_size),
                "TORCHELASTIC_RUN_ID": uuid.uuid4().hex,
                "TORCHELASTIC_RESTART_COUNT": "0",
                "TORCHELASTIC_USE_AGENT_STORE": "True",
            }
        for rank in range(world_size):
            rank_environment = {"RANK": str(rank), "LOCAL_RANK": str(rank)} if world_size > 1 else {}
            worker = _Worker(self.name, environment | rank_environment)
            self.workers.append(worker)
            worker.submit_function(partial(function, torch.device(self.devices[0].type)))

    def request_stop(self) -> None:
        if not self._is_stopping:
            self._is_stopping = True
            for worker in self.workers:
                with suppress(OSError):  # poll_workers reports a worker that has exited
                    worker.connection.send("stop")

    def poll_workers(self) -> bool:
        """Forward pending log records and return whether all ranks have finished. Raises the cause of a failure."""
        finished_futures = [worker.future for worker in self.workers if worker.future.done()]
        for worker in self.workers:
            for level, message in worker.receive_log_records():
                logger.log(level, "%s", self._prefix_name(message))
        if any(future.exception() for future in finished_futures):
            raise self._find_root_cause()
        return len(finished_futures) == len(self.workers)

    def join_workers(self) -> None:
        # All ranks exit concurrently, because destroying an NCCL process group is a collective call.
        for worker in self.workers:
            worker.executor.shutdown(wait=False)
        for worker in self.workers:
            multiprocessing.connection.wait([worker.process.sentinel], _EXIT_TIMEOUT_SECONDS)
            worker.close()

    def kill_workers(self) -> None:
        """Files are written atomically, so no worker needs an orderly exit."""
        for worker in self.workers:
            worker.close()

    def _find_root_cause(self) -> BaseException:
        # When a rank is killed, its peers crash on the broken connection, and may report that first.
        if all(isinstance(error, WorkerCrashError) for error in self._get_errors().values()):
            concurrent.futures.wait([worker.future for worker in self.workers], _PEER_FAILURE_TIMEOUT_SECONDS)
        rank, error = min(self._get_errors().items(), key=lambda item: _get_error_priority(item[1]))
        if isinstance(error, TerminatedWorkerError):
            subject = f"{self.name}: Rank {rank}" if len(self.workers) > 1 else self.name
            return AutosegError(f"{subject} {self.workers[rank].describe_termination()}")
        if isinstance(error, AutosegError):
            return type(error)(self._prefix_name(str(error)))
        return AutosegError(self._prefix_name(f"{error!r}{error.__cause__ or ''}"))

    def _get_errors(self) -> dict[int, BaseException]:
        futures = [worker.future for worker in self.workers]
        return {rank: error for rank, future in enumerate(futures) if future.done() and (error := future.exception())}

    def _prefix_name(self, message: str) -> str:
        return message if self.name in message else f"{self.name}: {message}"


def _get_error_priority(error: BaseException) -> int:
    """The error with the lowest value is the most likely root cause."""
    if isinstance(error, TerminatedWorkerError):
        return 0
    return 2 if isinstance(error, WorkerCrashError) else 1


class _Worker:
    """An executor with a single process, since each rank needs a different environment."""

    def __init__(self, name: str, environment: dict[str, str]) -> None:
        descriptor, output_path = tempfile.mkstemp(prefix="autoseg-", suffix=".log")
        os.close(descriptor)
        self._output_path = Path(output_path)
        self.connection, self._child_connection = multiprocessing.Pipe()
        self._context = _SingleProcessContext(name)
        self.executor = ProcessPoolExecutor(
            max_workers=1,
            context=self._context,
            initializer=initialize_worker,
            initargs=(self._child_connection, self._output_path),
            env=environment,
        )

    @property
    def process(self) -> LokyProcess:
        return self._context.process

    def submit_function(self, function: Callable[..., object]) -> None:
        self.future = self.executor.submit(run_function, function)
        self._child_connection.close()

    def receive_log_records(self) -> list[tuple[int, str]]:
        records = []
        with suppress(EOFError, OSError):  # the future reports a worker that has exited
            while self.connection.poll():
                records.append(self.connection.recv())
        return records

    def describe_termination(self) -> str:
        """The exit code of a process that died, and its last output."""
        self.executor.shutdown(kill_workers=True)
        output_lines = self._output_path.read_text(errors="replace").splitlines()
        return "\n".join([format_exit_code(self.process.exitcode), *output_lines[-_MAX_OUTPUT_LINES:]])

    def close(self) -> None:
        """Kill the process and its descendants, unless it has exited."""
        self.executor.shutdown(kill_workers=True)
        self.connection.close()
        with suppress(OSError):
            self._output_path.unlink()


class _SingleProcessContext(LokyContext):
    """Names the executor's process for `ps`, and keeps it, since the executor does not expose the exit code."""

    def __init__(self, process_name: str) -> None:
        self._process_name = process_name

    def Process(self, **options: Any) -> LokyProcess:
        self.process = LokyProcess(name=f"autoseg {self._process_name}", **options)
        return self.process
