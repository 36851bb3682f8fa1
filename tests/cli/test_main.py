import subprocess
import sys

import pytest

# The command acquires a lock that its worker needs, and the signal's exception skips the release.
DEADLOCKING_SCRIPT = """
import signal, sys, threading
from concurrent.futures import ThreadPoolExecutor
from autoseg.cli import main

def run_command(prog_name):
    lock = threading.Lock()
    with ThreadPoolExecutor(1) as pool:
        lock.acquire()
        pool.submit(lock.acquire)
        signal.raise_signal(signal.Signals[sys.argv[1]])
        lock.release()

signal.signal(signal.SIGINT, getattr(signal, sys.argv[2]))
main.app, main.STOP_TIMEOUT_SECONDS = run_command, 0.2
main.main()
"""


@pytest.mark.parametrize(
    ("signal_name", "inherited_sigint_handler", "expected_exit_code"),
    [("SIGINT", "default_int_handler", 130), ("SIGTERM", "default_int_handler", 143), ("SIGINT", "SIG_IGN", 0)],
)
def test_signal_ends_a_command_whose_cleanup_blocks(signal_name, inherited_sigint_handler, expected_exit_code):
    command = [sys.executable, "-c", DEADLOCKING_SCRIPT, signal_name, inherited_sigint_handler]
    assert subprocess.run(command, timeout=60).returncode == expected_exit_code
