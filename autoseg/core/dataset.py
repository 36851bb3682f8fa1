"""Structures, channels and cases of a dataset, independent of its layout on disk."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal

from pydantic import Field, InstanceOf

from autoseg.core.errors import InputError
from autoseg.core.records import FrozenModel

# How a file is paired with its reference image if their headers conflict. None rejects the conflict.
Pairing = Literal["index", "world"]


class Structure(FrozenModel):
    """A segmentation target. Structures in one group are mutually exclusive; different groups may overlap."""

    name: str = Field(min_length=1, description="Unique name of the structure.")
    value: int = Field(gt=0, lt=2**32, description="Its value in a label map.")
    region: tuple[int, ...] = Field(default=(), description="Label values whose union it is, as an nnU-Net region.")
    group: int = Field(default=0, ge=0, description="Index of its softmax group.")
    contralateral: str | None = Field(default=None, description="Structure that it becomes under a left-right flip.")

    @property
    def label_values(self) -> tuple[int, ...]:
        return self.region or (self.value,)


def get_structure_groups(structures: Sequence[Structure]) -> list[list[str]]:
    """Return the structure names of each group, in the order of the network's output channels."""
    groups = sorted({structure.group for structure in structures})
    return [[structure.name for structure in structures if structure.group == group] for group in groups]


def fits_single_label_map(structures: Sequence[Structure]) -> bool:
    """Regions overlap, yet fit one label map: their dataset defines the order in which they are written."""
    if all(structure.region for structure in structures):
        return True
    has_unique_values = len({structure.value for structure in structures}) == len(structures)
    return len(get_structure_groups(structures)) == 1 and has_unique_values


def count_outputs(structures: Sequence[Structure]) -> int:
    """Count the network's output channels: one per structure, and one background per group."""
    return len(structures) + len(get_structure_groups(structures))


class Channel(FrozenModel):
    name: str = Field(description="Name of the input channel, such as CT.")
    optional: bool = Field(default=False, description="Whether a case may lack this channel.")
    pairing: Pairing | None = Field(
        default=None, description="Whether a conflicting header is resolved by voxel index or in world space."
    )


class ImageSource(FrozenModel):
    path: Path
    component: int | None = None  # channel index in a 4D or color file; None for a single-channel file
    pairing: Pairing | None = None


class LabelSource(FrozenModel):
    """A label map, or the binary mask of one structure."""

    path: Path
    values: dict[str, tuple[int, ...]]  # label values by structure; () for a mask, where any non-zero value counts
    ignore: int | None = None
    # For a mask: the label values of the case's negatives, which show that the file is a label map instead.
    reserved_values: frozenset[int] = frozenset()
    pairing: Pairing | None = None


class Case(FrozenModel):
    """A structure that is neither in a label file nor in `negatives` counts as unannotated."""

    name: str
    images: dict[str, ImageSource]  # by channel name, in channel order; optional channels may be absent
    labels: tuple[LabelSource, ...] = ()
    unannotated: tuple[str, ...] = ()
    negatives: tuple[str, ...] = ()  # structures that are known to be absent and have no label file
    patient: str | None = None

    @property
    def reference_path(self) -> Path:
        """The image on whose grid the prediction is written."""
        return next(iter(self.images.values())).path


class Dataset(FrozenModel):
    root: Path
    channels: tuple[Channel, ...]  # the first is the reference channel, on whose grid predictions are written
    structures: tuple[Structure, ...]
    cases: tuple[Case, ...]
    unlabeled: tuple[Case, ...] = ()  # images without labels, which the plan does not depend on
    unused_directories: tuple[Path, ...] = ()  # in `root`, with images that belong to no case
    patient_source: str  # how the patients were identified; it completes "Patients come from ..."
    splits: tuple[dict[str, tuple[str, ...]], ...] | None = None  # "train" and "val" of each fold
    inferred_metadata: dict[str, Any] | None = None  # the inferred dataset.json, if `root` has none
    source_channels: tuple[str, ...] = ()  # all channels in file-index order, if only a subset is used
    errors: tuple[InstanceOf[InputError] | str, ...] = ()  # of the excluded cases; `plan` raises them
