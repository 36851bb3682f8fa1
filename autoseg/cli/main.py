"""The entry point: process-wide setup of the allocator, logging and signals, and the exit code."""

import ctypes
import gc
import logging
import os
import platform
import signal
import sys
import threading
from pathlib import Path
from typing import NoReturn

from autoseg.cli.app import app
from autoseg.core.errors import AutosegError, InputError
from autoseg.core.parallel import get_global_rank, is_under_torchrun

# glibc reuses freed blocks smaller than the mmap threshold, and retains up to the trim threshold of free memory.
MMAP_THRESHOLD_BYTES, TRIM_THRESHOLD_BYTES = 2**28, 2**30
_MAX_MMAP_THRESHOLD_BYTES_OF_OLD_GLIBC = 2**25
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
STOP_TIMEOUT_SECONDS = 60.0


def configure_allocator() -> None:
    """Reduce the page faults of per-layer tensor allocations, which take a quarter of a small network's time.

    The settings are process-wide, so only the command line applies them, and before torch is imported.
    """
    if Path("/sys/kernel/mm/transparent_hugepage").is_dir():
        os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        if not libc.mallopt(_M_MMAP_THRESHOLD, MMAP_THRESHOLD_BYTES):
            libc.mallopt(_M_MMAP_THRESHOLD, _MAX_MMAP_THRESHOLD_BYTES_OF_OLD_GLIBC)
        libc.mallopt(_M_TRIM_THRESHOLD, TRIM_THRESHOLD_BYTES)


def main() -> None:
    configure_allocator()
    # Importing torch creates many long-lived objects, which the garbage collector would traverse repeatedly.
    gc.set_threshold(50_000)
    rank = get_global_rank()
    logger = logging.getLogger("autoseg")
    logger.addHandler(logging.StreamHandler())
    logger.setLevel(logging.ERROR if rank else logging.INFO)
    error_prefix = f"Error on rank {rank}" if rank else "Error"
    signal.signal(signal.SIGTERM, _stop_command)
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:  # a shell's background jobs ignore SIGINT
        signal.signal(signal.SIGINT, _stop_command)
    try:
        app(prog_name="autoseg")
    except InputError as error:
        logger.error("%s: %s", error_prefix, error)
        _exit_process(2)
    except (AutosegError, OSError, MemoryError) as error:
        logger.error("%s: %s", error_prefix, error)
        logger.info("Completed results are kept. Fix the cause and repeat the command to resume.")
        _exit_process(1)


def _stop_command(signal_number: int, frame: object) -> NoReturn:
    """Unwind the stack, and exit without the remaining cleanup after `STOP_TIMEOUT_SECONDS`.

    An exception from a signal handler can leave a lock acquired, and a thread pool's shutdown then never returns.
    """
    exit_code = 128 + signal_number
    timer = threading.Timer(STOP_TIMEOUT_SECONDS, os._exit, [exit_code])
    timer.daemon = True
    timer.start()
    raise KeyboardInterrupt if signal_number == signal.SIGINT else SystemExit(exit_code)


def _exit_process(exit_code: int) -> NoReturn:
    if is_under_torchrun():
        os._exit(exit_code)  # an orderly exit may block indefinitely on the other ranks
    sys.exit(exit_code)
