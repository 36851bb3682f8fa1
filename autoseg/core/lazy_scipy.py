"""SciPy's subpackages, imported on first access, because a command with nothing to do needs none of them.

SciPy's own lazy attributes are not thread-safe: concurrent imports can expose a partially initialized module.
"""

import importlib
import threading
from typing import Any

_MODULE_NAMES = {
    "csgraph": "scipy.sparse.csgraph",
    "ndimage": "scipy.ndimage",
    "sparse": "scipy.sparse",
    "spatial": "scipy.spatial",
}
_IMPORT_LOCK = threading.Lock()


def __getattr__(name: str) -> Any:
    if name not in _MODULE_NAMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    with _IMPORT_LOCK:
        module = globals()[name] = importlib.import_module(_MODULE_NAMES[name])
    return module
