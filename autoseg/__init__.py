"""Self-configuring medical image segmentation. Public names are imported lazily, on first access."""

import importlib
import logging
import os
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from autoseg.api.compare import compare
    from autoseg.api.demo import demo
    from autoseg.api.evaluate import IncompleteEvaluationError, evaluate
    from autoseg.api.export import export
    from autoseg.api.import_dicom import import_dicom
    from autoseg.api.plan import plan
    from autoseg.api.predict import predict
    from autoseg.api.report import report
    from autoseg.api.run import run
    from autoseg.api.select import select
    from autoseg.api.status import status
    from autoseg.api.train import train
    from autoseg.api.update import update
    from autoseg.core.errors import AutosegError, InputError
    from autoseg.core.geometry import Volume
    from autoseg.core.segmentation import Segmentation
    from autoseg.evaluation.prediction_comparison import PredictionComparison
    from autoseg.evaluation.summary import Summary
    from autoseg.inference.predictor import Predictor
    from autoseg.inference.result import Result
    from autoseg.schemas.review import Review

__version__ = "0.2.0"

__all__ = [
    "AutosegError",
    "IncompleteEvaluationError",
    "InputError",
    "PredictionComparison",
    "Predictor",
    "Result",
    "Review",
    "Segmentation",
    "Summary",
    "Volume",
    "compare",
    "demo",
    "evaluate",
    "export",
    "import_dicom",
    "plan",
    "predict",
    "report",
    "run",
    "select",
    "status",
    "train",
    "update",
]

# Each function is defined in the module of the same name in `api`.
_MODULE_BY_CLASS = {
    "AutosegError": "core.errors",
    "IncompleteEvaluationError": "api.evaluate",
    "InputError": "core.errors",
    "PredictionComparison": "evaluation.prediction_comparison",
    "Predictor": "inference.predictor",
    "Result": "inference.result",
    "Review": "schemas.review",
    "Segmentation": "core.segmentation",
    "Summary": "evaluation.summary",
    "Volume": "core.geometry",
}

# Without a handler, logging would print warnings to stderr even if the caller has not configured it.
logging.getLogger(__name__).addHandler(logging.NullHandler())

# By default, an OpenMP thread spins for milliseconds while it waits for another. If that one shares a core with a busy
# program, a training step takes many times as long. libgomp reads this when torch is imported.
if "OMP_WAIT_POLICY" not in os.environ:
    os.environ.setdefault("GOMP_SPINCOUNT", "3000")


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module 'autoseg' has no attribute {name!r}")
    module_name = _MODULE_BY_CLASS.get(name, f"api.{name}")
    return getattr(importlib.import_module(f"autoseg.{module_name}"), name)
