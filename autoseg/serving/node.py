"""Starts the node's threads: the receiver, the watcher, one sender per route, retention and the monitoring page."""

import gc
import importlib.util
import logging
import math
import sqlite3
import threading
import time
import warnings
from collections.abc import Callable
from contextlib import ExitStack, closing
from dataclasses import dataclass
from pathlib import Path

from autoseg.core.errors import AutosegError, InputError
from autoseg.serving.config import read_node_config
from autoseg.serving.database import Database, NodeDirectory
from autoseg.serving.jobs import JobQueue
from autoseg.serving.monitoring import write_monitoring_page
from autoseg.serving.spool import Spool
from autoseg.serving.status import SECONDS_PER_DAY
from autoseg.workspace.paths import acquire_lock

logger = logging.getLogger(__name__)

_POLL_SECONDS = 0.05
_STORAGE_RETRY_SECONDS = 10
_SHUTDOWN_TIMEOUT_SECONDS = 10
_MAX_RETENTION_POLL_SECONDS = 600
_MIN_PAGE_INTERVAL_SECONDS, _MAX_PAGE_INTERVAL_SECONDS = 2, 3600
_MAX_PAGE_CPU_FRACTION = 0.05


class Node:
    """Validates the configuration and loads the models. Nothing is written, and no port is open, before `run`."""

    def __init__(self, config_path: Path, work_directory: Path, device: str | None = None) -> None:
        if importlib.util.find_spec("pynetdicom") is None:
            raise InputError("`autoseg serve` requires pynetdicom. Install autoseg with the extra `node`.")
        self.config = config = read_node_config(config_path)
        self.directory = NodeDirectory.from_config_path(config_path, work_directory)
        self._stop_event = threading.Event()
        self._failed_thread_names: list[str] = []
        base_directory, tls = config_path.parent, config.listen.tls if config.listen else None
        self.ssl_context = tls.create_context(base_directory, "listen.tls", is_server=True) if tls else None
        self._watched_path = base_directory / config.watch.directory if config.watch else None
        if self._watched_path and not self._watched_path.is_dir():
            raise InputError(f"watch.directory: {self._watched_path} is not a directory. Create or mount it.")
        if self._watched_path and self.directory.path.resolve().is_relative_to(self._watched_path.resolve()):
            raise InputError(f"watch.directory contains {self.directory.path}. Choose another one, or pass --workdir.")
        from autoseg.serving.routes import load_routes  # imports torch

        self.routes = load_routes(config, base_directory, work_directory, device)

    def request_stop(self) -> None:
        self._stop_event.set()

    def run(self) -> None:
        """Serve until `request_stop`. Predictions run in the calling thread, so a signal interrupts them."""
        from autoseg.serving.receiver import Receiver
        from autoseg.serving.sender import Sender
        from autoseg.serving.watcher import DirectoryWatcher
        from autoseg.serving.worker import NO_ROUTE, Worker

        config, directory = self.config, self.directory
        directory.path.mkdir(mode=0o700, parents=True, exist_ok=True)
        warnings.filterwarnings("ignore", module="pydicom")  # its warnings quote invalid values, such as names
        gc.freeze()  # pynetdicom collects garbage every few seconds, which would traverse all of torch
        with ExitStack() as stack:
            stack.enter_context(acquire_lock(directory.lock_path, f"Another node is using {directory.path}."))
            database = stack.enter_context(closing(Database(directory.database_path)))
            database.create_tables()
            spool, jobs = Spool(directory, database, config.limits), JobQueue(database)
            spool.recover(max(source.settle_seconds for source in (config.listen, config.watch) if source))
            jobs.fail_jobs_of_removed_routes([NO_ROUTE, *(route.key for route in config.routes)])
            if config.listen:
                stack.enter_context(Receiver(config, config.listen, spool, jobs).open_port(self.ssl_context))
                logger.info("Listening on %s:%d as %s.", config.listen.host, config.listen.port, config.ae_title)
            if config.watch and self._watched_path:
                watcher = DirectoryWatcher(
                    self._watched_path, config.ae_title, config.watch.settle_seconds, spool, jobs, database
                )
                self._start_thread(stack, "watcher", watcher.poll_directory, watcher.poll_seconds)
                logger.info("Watching %s.", self._watched_path)
            for route in self.routes:
                sender = Sender(config.ae_title, route.config, route.ssl_context, directory, jobs)
                self._start_thread(stack, f"sender of {route.config.key}", sender.send_next_result, _POLL_SECONDS)
            retention_seconds = config.retention_days * SECONDS_PER_DAY
            self._start_thread(
                stack,
                "retention",
                lambda: spool.delete_expired_studies(retention_seconds),
                min(retention_seconds / 4, _MAX_RETENTION_POLL_SECONDS),
            )
            self._start_thread(stack, "page", _PageUpdater(directory, database).update_page, _MIN_PAGE_INTERVAL_SECONDS)
            logger.info("Research software: review every contour. Monitoring page: %s", directory.page_path)
            stack.callback(self.request_stop)
            self._repeat_step("worker", Worker(self.routes, directory, database, spool, jobs).process_next_job)
        if self._failed_thread_names:
            raise AutosegError(
                f"The node stopped after an internal error in the {self._failed_thread_names[0]} thread."
            )

    def _start_thread(self, stack: ExitStack, name: str, step: Callable[[], object], interval_seconds: float) -> None:
        def run_thread() -> None:
            try:
                self._repeat_step(name, step, interval_seconds)
            except Exception:  # without this thread, the node would acknowledge series that it never delivers
                logger.exception("The %s thread failed.", name)
                self._failed_thread_names.append(name)
                self.request_stop()

        thread = threading.Thread(target=run_thread, name=name, daemon=True)
        thread.start()
        stack.callback(thread.join, _SHUTDOWN_TIMEOUT_SECONDS)

    def _repeat_step(self, name: str, step: Callable[[], object], interval_seconds: float = _POLL_SECONDS) -> None:
        """Call `step` until the node stops, and wait after each call that returns a false value."""
        while not self._stop_event.is_set():
            try:
                if not step():
                    self._stop_event.wait(interval_seconds)
            except (OSError, sqlite3.OperationalError) as error:
                logger.error("The %s thread cannot use %s: %s. Retrying.", name, self.directory.path, error)
                self._stop_event.wait(_STORAGE_RETRY_SECONDS)


@dataclass
class _PageUpdater:
    directory: NodeDirectory
    database: Database
    change_count: int = -1
    write_time: float = -math.inf
    cpu_seconds: float = 0.0

    def update_page(self) -> None:
        """Rewrite the page after a change, but rarely enough that rendering does not delay jobs."""
        change_count, age_seconds = self.database.change_count, time.monotonic() - self.write_time
        is_affordable = age_seconds * _MAX_PAGE_CPU_FRACTION >= self.cpu_seconds
        if (change_count != self.change_count and is_affordable) or age_seconds > _MAX_PAGE_INTERVAL_SECONDS:
            start_seconds = time.thread_time()
            write_monitoring_page(self.directory, self.database)
            self.change_count, self.write_time = change_count, time.monotonic()
            self.cpu_seconds = time.thread_time() - start_seconds
