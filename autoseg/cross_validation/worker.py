"""The code that runs in a worker process of `process_pool`. It does not import torch, so it starts quickly."""

import logging
import os
import signal
import traceback
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection
from pathlib import Path
from threading import Event, RLock, Thread

from tqdm import tqdm

from autoseg.core.errors import AutosegError, InputError, StoppedError
from autoseg.core.parallel import get_global_rank

_STOP_EVENT = Event()


class WorkerCrashError(AutosegError):
    """A worker raised an unexpected exception. The message holds its traceback."""


def initialize_worker(connection: Connection, output_path: Path) -> None:
    """Send log records through `connection`, and redirect stdout and stderr to `output_path`."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent handles Ctrl-C
    # Libraries print to both streams, which would corrupt the parent's --json output and its progress bars.
    with output_path.open("ab") as output:
        for descriptor in (1, 2):
            os.dup2(output.fileno(), descriptor)
    # Started after the file is opened: opening it later would recreate the file that the thread has deleted.
    Thread(target=_monitor_parent, args=[connection, output_path], daemon=True).start()
    tqdm.set_lock(RLock())  # the default lock is a named semaphore, which a killed worker would leak
    logger = logging.getLogger("autoseg")
    logger.addHandler(_ConnectionHandler(connection))
    logger.setLevel(logging.ERROR if get_global_rank() else logging.INFO)


def run_function[Value](function: Callable[..., Value]) -> Value:
    """Call `function(stop_event=...)`, and convert its exceptions to types that the parent can always unpickle."""
    try:
        return function(stop_event=_STOP_EVENT)
    except InputError as error:
        raise InputError(str(error)) from error
    except StoppedError:
        raise
    except (AutosegError, OSError, MemoryError) as error:
        raise AutosegError(str(error) or "Out of memory.") from error
    except Exception as error:
        raise WorkerCrashError(traceback.format_exc()) from error


def _monitor_parent(connection: Connection, output_path: Path) -> None:
    """Any message is a stop request. End of file means that the parent has exited, even by SIGKILL."""
    with suppress(EOFError, OSError):
        while True:
            connection.recv()
            _STOP_EVENT.set()
    with suppress(OSError):
        output_path.unlink()
    os._exit(1)


class _ConnectionHandler(logging.Handler):
    def __init__(self, connection: Connection) -> None:
        super().__init__()
        self._connection = connection

    def emit(self, record: logging.LogRecord) -> None:
        self._connection.send((record.levelno, record.getMessage()))
