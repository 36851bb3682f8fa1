"""Out-of-fold predictions: each case's probabilities, as stored by the fold that held it out."""

import functools
import threading
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch

from autoseg.core.dataset import Case
from autoseg.core.errors import attribute_errors_to_case
from autoseg.core.files import write_atomically
from autoseg.core.geometry import Geometry
from autoseg.core.segmentation import Crop, ProbabilityMaps, Segmentation
from autoseg.evaluation.summary import Summary
from autoseg.inference.ensemble import Ensemble, combine_probabilities
from autoseg.inference.model import Model
from autoseg.inference.postprocessing import Postprocessor
from autoseg.io.images import read_geometry
from autoseg.networks.device import find_device
from autoseg.planning.task_context import TaskContext, load_reference_segmentation
from autoseg.preprocessing.preprocessor import load_images
from autoseg.schemas.postprocessing import PostprocessingConfig
from autoseg.workspace.paths import FoldDirectory

# The configurations that an ensemble averages, in the form that `TaskDirectory.get_fold` takes.
EnsembleMembers = tuple[str, ...]


def save_probabilities(path: Path, probabilities: ProbabilityMaps, structure_names: Sequence[str]) -> None:
    crops, geometry = [probabilities.maps[name] for name in structure_names], probabilities.geometry
    arrays: dict[str, Any] = {f"map{index}": crop.array for index, crop in enumerate(crops)}
    bboxes = [[(span.start, span.stop) for span in crop.bbox] for crop in crops]
    with write_atomically(path) as partial_path:
        np.savez(partial_path, shape=geometry.shape, affine=geometry.affine, boxes=bboxes, **arrays)


def load_probabilities(path: Path, structure_names: Sequence[str]) -> ProbabilityMaps:
    with np.load(path) as archive:
        bboxes = [tuple(slice(*span) for span in bbox) for bbox in archive["boxes"].tolist()]
        maps = {name: Crop(bboxes[index], archive[f"map{index}"]) for index, name in enumerate(structure_names)}
        return ProbabilityMaps(Geometry(archive["shape"], archive["affine"]), maps)


def merge_caveats(folds: Iterable[FoldDirectory]) -> str | None:
    """The distinct caveats of `folds`, which apply to all metrics that are derived from them."""
    caveats = (Summary.load(fold.summary_path).caveat for fold in folds)
    return " ".join(dict.fromkeys(filter(None, caveats))) or None


class OutOfFoldPredictions:
    """Predicts each case from the probabilities of the fold that held it out. Safe to use from several threads."""

    def __init__(self, context: TaskContext, device: torch.device | None = None) -> None:
        """`device` runs the mirrored inference, if any is requested."""
        self.context, plan = context, context.plan
        self.structure_names = [structure.name for structure in plan.structures]
        self.fold_names = {
            case: name for name, cases in zip(plan.fold_names, plan.folds, strict=True) for case in cases
        }
        self._load_record = functools.cache(lambda fold: Model.load(fold.model_path).record)
        self._create_mirrored_ensemble = functools.cache(
            lambda fold: Ensemble([Model.load(fold.model_path)], device or find_device(), mirror_tta=True)
        )
        self._inference_lock = threading.Lock()

    def load_reference(self, case: Case) -> Segmentation:
        """Return the labels on the grid of the reference channel."""
        with attribute_errors_to_case(case.name):
            return load_reference_segmentation(case, read_geometry(case.reference_path), self.structure_names)

    def create_postprocessor(
        self, case: Case, members: EnsembleMembers, selected: PostprocessingConfig | None = None
    ) -> Postprocessor:
        """Its priors come from the fold that held `case` out, and so not from the case's own labels."""
        # A channel subset inherits its post-processing, so the task's plan applies to every member.
        records = [
            self._load_record(fold).replace(config=self.context.plan.get_model_config(fold.configuration_name))
            for fold in self._get_folds(case, members)
        ]
        return Postprocessor.from_records(records, selected)

    def predict(
        self, case: Case, members: EnsembleMembers, geometry: Geometry, selected: PostprocessingConfig | None = None
    ) -> Segmentation:
        postprocessor = self.create_postprocessor(case, members, selected)
        probabilities = self.load_probabilities(case, members, postprocessor.config.mirror_tta)
        with attribute_errors_to_case(case.name):
            structures = self.context.plan.structures
            return combine_probabilities(probabilities, structures, geometry, postprocessor).segmentation

    def load_probabilities(self, case: Case, members: EnsembleMembers, mirror_tta: bool) -> list[ProbabilityMaps]:
        """Training stores the plain probabilities. Mirrored ones are computed and stored when first requested."""
        paths = []
        for fold in self._get_folds(case, members):
            path = fold.get_probabilities_path(case.name)
            if mirror_tta:
                path = path.parent / "mirrored" / path.name
                if not path.exists():
                    self._save_mirrored_probabilities(case, fold, path)
            paths.append(path)
        return [load_probabilities(path, self.structure_names) for path in paths]

    def _get_folds(self, case: Case, members: EnsembleMembers) -> list[FoldDirectory]:
        return [self.context.directory.get_fold(member, self.fold_names[case.name]) for member in members]

    def _save_mirrored_probabilities(self, case: Case, fold: FoldDirectory, path: Path) -> None:
        with self._inference_lock, attribute_errors_to_case(case.name):
            ensemble, volumes = self._create_mirrored_ensemble(fold), load_images(case)
            registrations = ensemble.register_channels(volumes, self.context.registration_directory)
            (probabilities,) = ensemble.predict(volumes, registrations).member_probabilities
        save_probabilities(path, probabilities, self.structure_names)
