"""`Predictor` loads models once and segments cases from files, DICOM or memory, with the same input checks."""

import os
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self, overload

import numpy as np

from autoseg.core.dataset import Case, Channel, ImageSource
from autoseg.core.errors import InputError
from autoseg.core.geometry import Volume
from autoseg.core.segmentation import Crop, Segmentation
from autoseg.inference.discovery import InputCase, find_single_case, get_channel_sources, read_case_volumes
from autoseg.inference.member_runner import MemberRunner
from autoseg.inference.model_resolution import ResolvedModels
from autoseg.inference.model_set import ModelArgument, ModelSet
from autoseg.inference.result import Result
from autoseg.io.formats.memory import InMemoryImage, WorldConvention, copy_in_memory_image
from autoseg.io.images import read_header
from autoseg.networks.device import find_device
from autoseg.preprocessing.preprocessor import load_images
from autoseg.preprocessing.resampling.segmentations import resample_segmentation
from autoseg.schemas.review import Review
from autoseg.workspace.paths import PathLike, resolve_work_directory

if TYPE_CHECKING:
    import SimpleITK as sitk
    from nibabel import Nifti1Image
    from nibabel.spatialimages import SpatialImage

    from autoseg.io.dicom.cases import DicomCase

ArrayWithAffine = tuple[np.ndarray, np.ndarray]


class Predictor:
    """Loads one or several models once and segments any number of cases with them.

    Args:
        model: A task, `TASK@average`, a fold directory, a model file, an exported zip, or an nnU-Net model directory
            or zip. A list of them gives one result with the structures of all. Default: the only trained task in
            `workdir`.
        structures: The structures to output, each as STRUCTURE or MODEL:STRUCTURE. Default: all.
        names: A JSON file, or its content, that maps a structure to its local ROI name or to an object with the keys
            "name" and "color" ("#rrggbb", or three integers from 0 to 255). It applies to DICOM and .seg.nrrd output.
        mirror: Whether to apply test-time augmentation over the axes that training mirrored.
        orientation: For an nnU-Net model that does not record it: the axis codes of its training files, such as "RAS".
        device: A PyTorch device, such as "cuda:0" or "cpu". Default: the fastest available device.
        workdir: The work directory. Default: `$AUTOSEG_WORKDIR`, otherwise `autoseg_work`.

    Attributes:
        channels: The input channels of all models. Results are on the grid of the first.
        structures: The structures that are output.
        identities: The name, version and hash of each model.
        content_hash: A hash of the models and of the options that affect a result.

    Raises:
        InputError: If a model does not exist, or is ambiguous, corrupt or stale, if two models output the same
            structure, or if `structures` or `names` is invalid.
    """

    def __init__(
        self,
        model: ModelArgument | ModelSet = None,
        *,
        structures: Sequence[str] | None = None,
        names: PathLike | Mapping[str, Any] | None = None,
        mirror: bool = False,
        orientation: str | None = None,
        device: str | None = None,
        workdir: PathLike | None = None,
    ) -> None:
        if not isinstance(model, ModelSet):
            model = ModelSet(model, resolve_work_directory(workdir), structures, names, mirror, orientation)
        self.model_set, self.device = model, find_device(device)
        self.channels, self.structures = model.channels, model.structures
        self.identities, self.content_hash = model.identities, model.content_hash
        self._runners = [MemberRunner(member, self.device) for member in model.members]

    @property
    def resolved_models(self) -> ResolvedModels:
        """The files and the post-processing of the first model."""
        return self.model_set.members[0].resolved_models

    @property
    def mirror_tta(self) -> bool:
        return any(member.mirror_tta for member in self.model_set.members)

    @overload
    def predict(self, images: PathLike | Mapping[str, PathLike], *, force: bool = False) -> Result[Volume]: ...
    @overload
    def predict(self, images: sitk.Image | Mapping[str, sitk.Image], *, force: bool = False) -> Result[sitk.Image]: ...
    @overload
    def predict(
        self, images: SpatialImage | Mapping[str, SpatialImage], *, force: bool = False
    ) -> Result[Nifti1Image]: ...
    @overload
    def predict(
        self, images: ArrayWithAffine | Mapping[str, ArrayWithAffine], *, world: WorldConvention, force: bool = False
    ) -> Result[np.ndarray]: ...
    @overload
    def predict(
        self, images: Mapping[str, Any], *, world: WorldConvention | None = None, force: bool = False
    ) -> Result[Any]: ...

    def predict(self, images: Any, *, world: WorldConvention | None = None, force: bool = False) -> Result[Any]:
        """Segment one case.

        Args:
            images: A file, a directory of files or of DICOM, a SimpleITK or nibabel image, a pair `(array, affine)`, or
                a mapping from channel names to files or images. `array` has shape (I, J, K) or (I, J), and `affine` has
                shape (4, 4): `affine @ (i, j, k, 1)` is the center of `array[i, j, k]` in millimeters. Inputs are never
                modified.
            world: The coordinate system of `affine`, "RAS" or "LPS". Required for arrays.
            force: Whether to segment an out-of-distribution input instead of raising an error.

        Returns:
            The result, whose images have the type and the grid of the model's first channel in `images`.

        Raises:
            InputError: If a channel is missing, unreadable, misaligned or out of distribution.
            AutosegError: If the device has too little memory, or the network output is not finite.
        """
        if isinstance(images, str | os.PathLike):
            case = find_single_case(Path(images), self.model_set, "Use `autoseg.predict` for several.")
            return self.predict_case(case, read_case_volumes(case), force=force)
        if isinstance(images, Mapping):
            case_input = _CaseInput.from_mapping(images, self.channels, world)
        else:
            case_input = _CaseInput.from_image(images, self.channels, self.model_set.source_channels, world)
        if any(isinstance(image, tuple) for image in (images.values() if isinstance(images, Mapping) else [images])):
            self.check_orientation_known("An array")
        case, volumes = case_input.case, load_images(case_input.case, case_input.volumes)
        unoriented_channels = [
            *case_input.unoriented_channels,
            *_find_unoriented_channels(case, volumes.keys() - case_input.volumes.keys()),
        ]
        result = self.predict_volumes(
            volumes, get_channel_sources(case), force=force, unoriented_channels=unoriented_channels
        )
        return result.bind_inputs(case, case_input.to_source_type)

    def predict_dicom_case(self, case: DicomCase, *, force: bool = False) -> Result[Volume]:
        """Read and segment a case of `find_dicom_cases`. Its result can be saved as RTSTRUCT or SEG."""
        return self.predict_case(case, read_case_volumes(case), force=force)

    def predict_case(self, case: InputCase, volumes: Mapping[str, Volume], *, force: bool = False) -> Result[Volume]:
        """Segment `volumes`, which `read_case_volumes` has returned for `case`."""
        unoriented_channels = []
        if isinstance(case, Case):
            unoriented_channels = _find_unoriented_channels(case, volumes)
        else:
            self.check_orientation_known("DICOM input")
        result = self.predict_volumes(
            volumes, get_channel_sources(case), force=force, unoriented_channels=unoriented_channels
        )
        return result.bind_inputs(case)

    def predict_volumes(
        self,
        volumes: Mapping[str, Volume],
        sources: Mapping[str, object],
        *,
        force: bool = False,
        unoriented_channels: Collection[str] = (),
    ) -> Result[Volume]:
        """Segment loaded channels. `sources` identifies the file or series of each channel in error messages."""
        geometry = volumes[self.channels[0].name].geometry
        unoriented_channels = [name for name in unoriented_channels if min(volumes[name].geometry.shape) > 1]
        masks: dict[str, Crop] = {}
        predictions, review_functions = {}, []
        for runner in self._runners:
            prediction, create_review = runner.predict(volumes, sources, unoriented_channels, force)
            member_masks = resample_segmentation(prediction.segmentation, geometry).masks
            for name in runner.member.structure_names:
                masks[name], predictions[name] = member_masks[name], prediction
            review_functions.append(create_review)
        create_review = partial(_merge_reviews, review_functions)
        return Result(Segmentation(geometry, masks), self.model_set, volumes, predictions, create_review)

    def check_orientation_known(self, source: str) -> None:
        """Raise InputError if an nnU-Net model requires `orientation` for `source`, such as "DICOM input"."""
        for runner in self._runners:
            runner.ensemble.check_orientation_known(source)

    def compute_disagreement(self, result: Result[Volume]) -> Volume:
        """Return, per voxel, the percentage of folds that differ from `result`. It requires a single model."""
        (runner,) = self._runners
        registrations = result.predictions[self.structures[0].name].registrations
        return runner.compute_disagreement(result.volumes, result.segmentation, registrations)


def _find_unoriented_channels(case: Case, file_channels: Collection[str]) -> list[str]:
    return [name for name in file_channels if not read_header(case.images[name].path).has_orientation]


def _merge_reviews(review_functions: Sequence[Callable[[], Review]]) -> Review:
    reviews = [create_review() for create_review in review_functions]
    return Review(
        structures={name: structure for review in reviews for name, structure in review.structures.items()},
        flags=list(dict.fromkeys(flag for review in reviews for flag in review.flags)),
        is_out_of_distribution=any(review.is_out_of_distribution for review in reviews),
    )


@dataclass(frozen=True, eq=False)
class _CaseInput:
    """The `images` argument of `Predictor.predict`, split into files and in-memory volumes."""

    case: Case
    volumes: dict[str, Volume]
    to_source_type: Callable[[np.ndarray], Any] | None  # None if the reference channel is a file
    unoriented_channels: Collection[str]  # of `volumes`

    @classmethod
    def from_mapping(
        cls, images: Mapping[str, object], channels: Sequence[Channel], world: WorldConvention | None
    ) -> Self:
        names = [channel.name for channel in channels]
        if images.keys() - names or any(not channel.optional and channel.name not in images for channel in channels):
            raise InputError(f"The model expects the channels {', '.join(names)}, got {', '.join(map(str, images))}.")
        sources, converters, unoriented_channels = {}, {}, []
        volumes: dict[str, Volume] = {}
        for name in filter(images.__contains__, names):
            if isinstance(image := images[name], str | os.PathLike):
                sources[name] = ImageSource(path=Path(image))
            else:
                image_copy = copy_in_memory_image(image, world)
                sources[name], converters[name] = ImageSource(path=image_copy.name), image_copy.to_source_type
                volumes |= _split_components(image_copy, [name])
                if not image_copy.has_orientation:
                    unoriented_channels.append(name)
        return cls(Case(name="", images=sources), volumes, converters.get(names[0]), unoriented_channels)

    @classmethod
    def from_image(
        cls, image: object, channels: Sequence[Channel], source_channels: Sequence[str], world: WorldConvention | None
    ) -> Self:
        """`image` contains either all of `source_channels`, in order, or the model's only required channel."""
        image_copy, names = copy_in_memory_image(image, world), [channel.name for channel in channels]
        is_single_channel = len(image_copy.voxels) == 1 and all(channel.optional for channel in channels[1:])
        components = _split_components(image_copy, names[:1] if is_single_channel else source_channels)
        volumes = {name: components[name] for name in names if name in components}
        case = Case(name="", images=dict.fromkeys(volumes, ImageSource(path=image_copy.name)))
        return cls(case, volumes, image_copy.to_source_type, () if image_copy.has_orientation else list(volumes))


def _split_components(image: InMemoryImage, channel_names: Sequence[str]) -> dict[str, Volume]:
    if len(image.voxels) != len(channel_names):
        raise InputError(
            f"{image.name} has {len(image.voxels)} component(s) per voxel, but the model expects "
            f"{', '.join(channel_names)}. Pass a dictionary that maps each channel name to an image."
        )
    return {name: Volume(voxels, image.geometry) for name, voxels in zip(channel_names, image.voxels, strict=True)}
