"""Polling for other processes, with a timeout that suits a loaded machine."""

import time


def wait_until(condition, timeout_seconds=600):
    """Return the first truthy value of `condition()`."""
    deadline = time.monotonic() + timeout_seconds
    while not (value := condition()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"The condition was still false after timeout_seconds={timeout_seconds}.")
        time.sleep(0.2)
    return value
