"""The prediction for one case, and the writers of its output files. Importing this module does not load torch."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from autoseg.core.dataset import Case, Structure, fits_single_label_map
from autoseg.core.errors import InputError
from autoseg.core.files import encode_file_name, write_atomically
from autoseg.core.geometry import Volume
from autoseg.core.parallel import DICOM_LOCK
from autoseg.inference.discovery import InputCase, get_input_paths
from autoseg.inference.model_set import ModelSet
from autoseg.io.dicom.writer_options import WriterOptions
from autoseg.io.formats.header import (
    SEGMENTATION_EXTENSION,
    SUPPORTED_EXTENSIONS_TEXT,
    TIFF_EXTENSIONS,
    get_output_extension,
    is_raster_image,
    split_extension,
)
from autoseg.io.images import list_image_files, write_image
from autoseg.schemas.review import Review
from autoseg.workspace.paths import PathLike

if TYPE_CHECKING:
    from matplotlib.figure import Figure

    from autoseg.core.segmentation import Segmentation
    from autoseg.inference.ensemble import EnsemblePrediction

DICOM_FORMATS = ("rtstruct", "seg")
OUTPUT_FORMATS = ("nifti", "seg.nrrd", *DICOM_FORMATS)
DICOM_EXTENSION = ".dcm"
# These are two levels deep, because a directory of images next to the masks would be discovered as a case.
_DISAGREEMENT_DIRECTORY = "review/disagreement"
_PREVIEW_DIRECTORY = "review/previews"
SHARED_DIRECTORIES = (_DISAGREEMENT_DIRECTORY, _PREVIEW_DIRECTORY)

# Keyed by path relative to the output directory. Each image is computed only when it is written, to bound memory.
FileWriters = dict[str, Callable[[Path], None]]


@dataclass(frozen=True, eq=False)
class Result[Image]:
    """The prediction for one case. Its images have the type and the grid of the input's reference channel."""

    segmentation: Segmentation = field(repr=False)
    model_set: ModelSet = field(repr=False)
    volumes: Mapping[str, Volume] = field(repr=False)
    predictions: Mapping[str, EnsemblePrediction] = field(repr=False)  # by structure name
    _create_review: Callable[[], Review] = field(repr=False)
    _case: InputCase | None = field(default=None, repr=False)
    _to_source_type: Callable[[np.ndarray], Image] | None = field(default=None, repr=False)

    def bind_inputs(self, case: InputCase, to_source_type: Callable[[np.ndarray], Any] | None = None) -> Result[Any]:
        """Return a copy that saves with the header of `case`. `to_source_type` is set for an in-memory reference."""
        return replace(self, _case=case, _to_source_type=to_source_type)

    @property
    def structures(self) -> tuple[Structure, ...]:
        return self.model_set.structures

    @property
    def writer_options(self) -> WriterOptions:
        """The models' identities, the local names and colors, and the review, for an RTSTRUCT or SEG file."""
        identities, styles = self.model_set.identities, self.model_set.roi_styles
        versions = [str(identity.version or "unknown") for identity in identities]
        return WriterOptions(
            model_name=" + ".join(identity.name for identity in identities),
            model_version=" + ".join(versions) if any(identity.version for identity in identities) else "",
            model_hash=" + ".join(identity.hash for identity in identities),
            roi_names=styles.names,
            roi_colors=styles.colors,
            roi_descriptions={
                name: "; ".join(structure.flags)
                for name, structure in self.review.structures.items()
                if structure.flags
            },
            review_flags=self.review.flag_messages,
        )

    @cached_property
    def review(self) -> Review:
        """The volume in milliliters, the expected Dice and the flags of each structure."""
        return self._create_review()

    def labels(self) -> Image:
        """Build the label map.

        Returns:
            An integer image with the shape of the reference channel and the label values of the training dataset.

        Raises:
            InputError: If the model's structures overlap or have the same label value.
        """
        if not fits_single_label_map(self.structures):
            raise InputError(
                "The model's structures overlap or have the same label value. Call `mask(name)` for each structure."
            )
        label_values = {structure.name: structure.value for structure in self.structures}
        return self._convert_volume(self.segmentation.to_label_map(label_values))

    def mask(self, structure: str) -> Image:
        """Build the binary mask of one structure.

        Args:
            structure: The structure's name.

        Returns:
            An image with the shape of the reference channel: 1 inside the structure and 0 outside.

        Raises:
            InputError: If the model has no such structure.
        """
        self._check_structure_name(structure)
        return self._convert_volume(self.segmentation.to_label_map({structure: 1}))

    def probabilities(self, structure: str) -> Image:
        """Build the probability map of one structure.

        Args:
            structure: The structure's name.

        Returns:
            A floating-point image with the shape of the reference channel and values in [0, 1].

        Raises:
            InputError: If the model has no such structure.
        """
        self._check_structure_name(structure)
        return self._convert_volume(self._resample_probability(structure))

    def show(self, title: str = "") -> Figure:
        """Draw the contours on each channel in three planes.

        Args:
            title: The figure's title. The expected Dice is appended to it.

        Returns:
            A matplotlib figure, which a notebook displays and `savefig` writes. No window is opened.
        """
        from autoseg.visualization.overlays import draw_overlay, encode_figure

        if self.review.expected_dice is not None:
            title = ": ".join(filter(None, (title, f"expected Dice {self.review.expected_dice:.2f}")))
        figure = draw_overlay(self.volumes, self._rename_masks(), channels=self.model_set.channels, title=title)
        # IPython knows how to display a figure only after pyplot has been used.
        vars(figure)["_repr_png_"] = partial(encode_figure, figure)
        return figure

    def save(self, path: PathLike, *, format: str | None = None, overwrite: bool = False) -> list[Path]:
        """Write the masks.

        Args:
            path: The output file. `.seg.nrrd` is a 3D Slicer segmentation, and `.dcm` requires DICOM input. Any other
                image extension gives a label map or, if the structures overlap, one mask per structure in a directory
                named `path` without its extension.
            format: For `.dcm`: "rtstruct" (default) or "seg".
            overwrite: Whether to replace existing files. Input files are never replaced.

        Returns:
            The paths of the written files.

        Raises:
            InputError: If the format cannot store the result, or if an output file exists or is an input.
        """
        target = Path(path)
        output_format = resolve_file_format(target, format)
        stem, extension = split_extension(target.name)
        shape = self.segmentation.geometry.shape
        if is_raster_image(target) and extension not in TIFF_EXTENSIONS and (extension != ".png" or shape[0] > 1):
            raise InputError(
                f"{target} cannot store a label map of shape {shape}. Use .nii.gz, or .png for a single slice."
            )
        writer_by_path = {
            target.parent / (stem + name) if "/" in name else target: writer
            for name, writer in self.create_writers(output_format, "", extension).items()
        }
        input_files = filter(Path.is_file, get_input_paths(self._case) if self._case else ())
        input_paths = {file.resolve() for input_file in input_files for file in list_image_files(input_file)}
        for output_path in writer_by_path:
            if output_path.resolve() in input_paths:
                raise InputError(f"{output_path} is an input and would be overwritten. Choose another path.")
            if output_path.exists() and not overwrite:
                raise InputError(f"{output_path} exists. Choose another path, or pass overwrite=True to replace it.")
        for output_path, writer in writer_by_path.items():
            writer(output_path)
        return list(writer_by_path)

    def create_writers(self, output_type: str, case_name: str, extension: str = "") -> FileWriters:
        """`output_type` is in OUTPUT_FORMATS, "probabilities" or "previews". `extension` applies to "nifti"."""
        stem = encode_file_name(case_name)
        match output_type:
            case "nifti":
                return create_mask_writers(
                    case_name, self._reference_path, self.segmentation, self.structures, extension
                )
            case "seg.nrrd":
                return {stem + SEGMENTATION_EXTENSION: self._write_segments}
            case "probabilities":
                extension = _get_extension(self._reference_path, floating_point=True)
                return {
                    f"probabilities/{stem}/{encode_file_name(name)}{extension}": _create_image_writer(
                        partial(self._resample_probability, name), self._reference_path
                    )
                    for name in self.segmentation.masks
                }
            case "previews":
                return {f"{_PREVIEW_DIRECTORY}/{stem}.png": partial(self._write_preview, case_name)}
        return {stem + DICOM_EXTENSION: partial(self._write_dicom, output_type)}

    def create_disagreement_writers(self, case_name: str, disagreement: Volume) -> FileWriters:
        name = f"{_DISAGREEMENT_DIRECTORY}/{encode_file_name(case_name)}{_get_extension(self._reference_path)}"
        return {name: _create_image_writer(lambda: disagreement, self._reference_path)}

    def _repr_html_(self) -> str:
        return self.review._repr_html_()

    @property
    def _reference_path(self) -> Path | None:
        return self._case.reference_path if isinstance(self._case, Case) and not self._to_source_type else None

    def _resample_probability(self, structure_name: str) -> Volume:
        prediction = replace(self.predictions[structure_name], segmentation=self.segmentation)
        return prediction.resample_probability(structure_name)

    def _rename_masks(self) -> Segmentation:
        return replace(self.segmentation, masks=self.model_set.roi_styles.to_local_keys(self.segmentation.masks))

    def _write_segments(self, path: Path) -> None:
        from autoseg.io.segments import write_segments

        styles, values = self.model_set.roi_styles, {structure.name: structure.value for structure in self.structures}
        write_segments(path, self._rename_masks(), styles.to_local_keys(styles.colors), styles.to_local_keys(values))

    def _write_dicom(self, output_format: str, path: Path) -> None:
        if self._case is None or isinstance(self._case, Case):
            raise InputError(f"{path} requires DICOM input, whose series it references. Use .seg.nrrd or .nii.gz.")
        write = self._case.write_rtstruct if output_format == "rtstruct" else self._case.write_seg
        options = self.writer_options
        with DICOM_LOCK:
            write(path, self.segmentation, options)

    def _write_preview(self, title: str, path: Path) -> None:
        from autoseg.visualization.overlays import encode_figure

        with write_atomically(path) as partial_path:
            partial_path.write_bytes(encode_figure(self.show(title)))

    def _convert_volume(self, volume: Volume) -> Any:
        return self._to_source_type(volume.array) if self._to_source_type else volume

    def _check_structure_name(self, name: str) -> None:
        if name not in self.segmentation.masks:
            names = ", ".join(structure.name for structure in self.structures)
            raise InputError(f"The model has no structure {name}. Choose from: {names}.")


def resolve_file_format(path: Path, output_format: str | None) -> str:
    """Return the format that the extension of `path` selects. `output_format` must not contradict it."""
    stem, extension = split_extension(path.name)
    formats: Sequence[str]
    if path.suffix.lower() == DICOM_EXTENSION:
        formats = DICOM_FORMATS
    elif stem and extension:
        formats = ["seg.nrrd" if extension == SEGMENTATION_EXTENSION else "nifti"]
    else:
        raise InputError(
            f"{path} is not an image file name. Use one of the extensions {SUPPORTED_EXTENSIONS_TEXT} or .dcm."
        )
    if output_format not in (None, *formats):
        raise InputError(f"format must be {' or '.join(formats)} for {path}, got {output_format!r}.")
    return output_format or formats[0]


def create_mask_writers(
    case_name: str,
    reference_path: Path | None,
    segmentation: Segmentation,
    structures: Sequence[Structure],
    extension: str = "",
) -> FileWriters:
    """The masks copy the format and the header of `reference_path`, which is None for DICOM or in-memory input."""
    stem, extension = encode_file_name(case_name), extension or _get_extension(reference_path)
    if fits_single_label_map(structures):
        label_values_by_file = {stem + extension: {structure.name: structure.value for structure in structures}}
    else:
        label_values_by_file = {
            f"{stem}/{encode_file_name(structure.name)}{extension}": {structure.name: 1} for structure in structures
        }
    return {
        name: _create_image_writer(partial(segmentation.to_label_map, label_values), reference_path)
        for name, label_values in label_values_by_file.items()
    }


def _get_extension(reference_path: Path | None, floating_point: bool = False) -> str:
    return get_output_extension(reference_path, floating_point=floating_point) if reference_path else ".nii.gz"


def _create_image_writer(create_volume: Callable[[], Volume], reference_path: Path | None) -> Callable[[Path], None]:
    return lambda path: write_image(path, create_volume(), reference_path=reference_path)
