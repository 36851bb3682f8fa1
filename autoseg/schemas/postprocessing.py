"""Post-processing: the settings that `select` chooses, and the priors that a model learns from its training labels.

Triples are ordered superior-inferior, anterior-posterior, left-right.
"""

from typing import Annotated

from pydantic import Field, PositiveFloat

from autoseg.core.records import FrozenModel
from autoseg.schemas.network import make_import_field

Triple = tuple[float, float, float]
# Component priors tolerate a patient or a grid that is tilted by this slope, about 30 degrees.
MAX_TILT_SLOPE = 0.6


class PostprocessingConfig(FrozenModel):
    """The fields that selection.json and bundle.json have in common."""

    largest_only: tuple[str, ...] = Field(
        default=(), description="Structures of which only the largest connected component is kept."
    )
    thresholds: dict[str, Annotated[float, Field(gt=0, lt=1)]] = Field(
        default_factory=dict, description="By structure: its probability threshold against the background, if not 0.5."
    )
    min_component_ml: dict[str, PositiveFloat] = Field(
        default_factory=dict, description="By structure: smaller components are removed, except for the largest."
    )
    min_peak_probabilities: dict[str, Annotated[float, Field(gt=0, lt=1)]] = Field(
        default_factory=dict,
        description="By structure: components whose max probability is lower are removed, except the most probable.",
    )
    mirror_tta: bool = Field(default=False, description="Whether to average over the flips used in training.")
    largest_of_labels: tuple[tuple[int, ...], ...] = make_import_field(
        (), "Sets of label values. In this order, only the largest connected component of each set's union is kept."
    )

    def to_postprocessing(self) -> PostprocessingConfig:
        """Return these fields alone, without those of a subclass."""
        return PostprocessingConfig(**{name: getattr(self, name) for name in PostprocessingConfig.model_fields})

    @property
    def structure_names(self) -> list[str]:
        """The structures that any setting names."""
        settings = self.thresholds, self.min_peak_probabilities, self.min_component_ml, self.largest_only
        return list(dict.fromkeys(name for names in settings for name in names))

    def describe_structure(self, name: str) -> list[str]:
        steps = []
        if name in self.thresholds:
            steps.append(f"threshold {self.thresholds[name]:g}")
        if name in self.min_peak_probabilities:
            steps.append(f"components that reach probability {self.min_peak_probabilities[name]:g}")
        if name in self.min_component_ml:
            steps.append(f"components of at least {self.min_component_ml[name]:.2g} ml")
        if name in self.largest_only:
            steps.append("largest connected component")
        return steps

    def describe_steps(self) -> list[str]:
        steps = [f"{name}: {', '.join(self.describe_structure(name))}" for name in self.structure_names]
        return ["test-time mirroring", *steps] if self.mirror_tta else steps


class RelativeRegion(FrozenModel):
    """A bounding box whose origin is the centroid of the structure `anchor`."""

    anchor: str
    min_mm: Triple
    max_mm: Triple


class ComponentPrior(FrozenModel):
    """Where the connected components of an anatomical structure can be. Both limits include a margin."""

    is_connected: bool = Field(description="Whether the structure is one component in nearly all training labels.")
    max_extent_mm: Triple = Field(description="Max size of the bounding box of all its components.")
    regions: tuple[RelativeRegion, ...] = Field(default=(), description="Its location relative to other structures.")
