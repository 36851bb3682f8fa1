"""Thread pools over cases, progress bars, and torchrun detection that does not import torch."""

import copy
import logging
import os
import threading
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from typing import TYPE_CHECKING, Any

from autoseg.core.errors import InputError, InputErrorGroup, raise_input_errors

if TYPE_CHECKING:
    from tqdm import tqdm

# Reading and writing DICOM both replace the global filters of `warnings`, which is not thread-safe.
DICOM_LOCK = threading.RLock()
# Each thread holds a full volume, so memory sets this limit, not the CPU count.
_MAX_THREADS = 6
_CASE_THREAD_PREFIX = "autoseg-case"


def get_cpu_count() -> int:
    """Return the count of logical CPUs that this process may use."""
    return os.process_cpu_count() or 1


def track_progress[Item](items: Iterable[Item] | None, label: str, **options: Any) -> tqdm:
    """Return a progress bar that is shown only on a terminal, and only if the "autoseg" logger is at level INFO."""
    is_enabled = logging.getLogger("autoseg").isEnabledFor(logging.INFO)
    return _create_progress_bar_class()(items, desc=label, disable=None if is_enabled else True, leave=False, **options)


@cache
def _create_progress_bar_class() -> type[tqdm]:
    """tqdm's default lock is a named semaphore, for which multiprocessing starts a second interpreter."""
    from tqdm import tqdm

    class ProgressBar(tqdm):
        pass

    ProgressBar.set_lock(threading.RLock())
    return ProgressBar


def run_in_threads[Item](function: Callable[[Item], object], items: Sequence[Item]) -> None:
    """Apply `function` to the chunks of one volume: serially inside `map_cases`, otherwise in a thread pool."""
    if len(items) < 2 or threading.current_thread().name.startswith(_CASE_THREAD_PREFIX):
        for item in items:
            function(item)
        return
    with ThreadPoolExecutor(min(get_cpu_count(), _MAX_THREADS)) as pool:
        list(pool.map(function, items))


def map_cases[Item, Result](
    function: Callable[[Item], Result], items: Sequence[Item], label: str, errors: Sequence[InputError | str] = ()
) -> list[Result]:
    """Apply `function` to `items` in threads, then raise `errors` and every `InputError` of `function` together."""

    def process_item(item: Item) -> Result | InputError:
        try:
            return function(item)
        except InputError as error:
            return _copy_without_traceback(error)

    pool = ThreadPoolExecutor(min(get_cpu_count(), _MAX_THREADS), _CASE_THREAD_PREFIX)
    try:
        results = list(track_progress(pool.map(process_item, items), label, total=len(items), unit="case"))
    finally:
        pool.shutdown(cancel_futures=True)
    raise_input_errors([*errors, *(result for result in results if isinstance(result, InputError))])
    return results


def is_under_torchrun() -> bool:
    return "TORCHELASTIC_RUN_ID" in os.environ


def get_global_rank() -> int:
    """Return the rank of this process under torchrun, or 0."""
    return int(os.environ.get("RANK", 0)) if is_under_torchrun() else 0


def _copy_without_traceback(error: InputError) -> InputError:
    """The frames of a traceback would keep the arrays of a failed case in memory."""
    if isinstance(error, InputErrorGroup):
        return InputErrorGroup([_copy_without_traceback(member) for member in error.errors])
    return copy.copy(error)
