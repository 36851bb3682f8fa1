"""The preprocessing in a plan: normalization and registration of each channel, and the target grid."""

from typing import Annotated, Literal, Self

from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt, model_validator

from autoseg.core.dataset import Channel
from autoseg.core.records import FrozenModel
from autoseg.schemas.network import Axis, make_import_field

Modality = Literal["ct", "pet", "other"]


class ClaheConfig(FrozenModel):
    """Contrast-limited adaptive histogram equalization of each slice. The defaults are scikit-image's."""

    tile_count: int = Field(default=8, ge=1, le=64, description="Tiles along each side of a slice.")
    clip_limit: float = Field(default=0.01, gt=0, le=1, description="Histogram clip limit, as a fraction of a tile.")
    bin_count: int = Field(default=256, ge=2, le=4096, description="Histogram bins.")


class NormalizationConfig(FrozenModel):
    """Intensities become (value - center) / scale. Without `center` and `scale`, each scan is z-scored."""

    center: float | None = Field(default=None, description="Subtracted value, in the scan's units (HU for CT).")
    scale: PositiveFloat | None = Field(default=None, description="Divisor, in the scan's units.")
    clip_range: tuple[float, float] | None = Field(
        default=None, description="Min and max to which intensities are clipped first, in the scan's units."
    )
    asinh: bool = Field(
        default=False, description="Whether to apply asinh last: linear near the center, logarithmic far from it."
    )
    clahe: ClaheConfig | None = Field(default=None, description="CLAHE after clipping. Its output is in [0, 1].")
    include_background: bool = Field(
        default=False, description="Whether the z-score statistics include padding and masked background."
    )
    nonzero_mask: bool = make_import_field(
        False, "With `resize`: whether only voxels inside the filled mask of non-zero voxels are normalized."
    )
    min_max: bool = make_import_field(False, "Whether each scan is scaled to [0, 1] instead of z-scored.")

    @model_validator(mode="after")
    def _check_center_and_scale(self) -> Self:
        if (self.center is None) != (self.scale is None):
            raise ValueError(f"set both center and scale, or neither; got center={self.center}, scale={self.scale}")
        return self


class RegistrationConfig(FrozenModel):
    """Channels with equal configurations get one transform. The defaults of the last stage are Ren's."""

    transform_type: Literal["rigid", "deformable"] = Field(
        default="deformable", description="A deformable registration is initialized with a rigid one."
    )
    group: str = Field(default="", description="Channels with different group names get separate transforms.")
    iteration_count: int = Field(default=600, ge=1, le=10_000, description="Optimizer iterations per resolution.")
    sample_count: int = Field(default=5000, ge=100, le=100_000, description="Sampled points per iteration.")
    shrink_factors: tuple[Annotated[int, Field(ge=1, le=32)], ...] = Field(
        default=(4, 2, 1), min_length=1, max_length=6, description="Downsampling factor of each resolution."
    )
    grid_spacing_mm: float = Field(
        default=10.0, ge=4, description="B-spline control point spacing at the last resolution, in mm."
    )
    rigidity_weight: NonNegativeFloat = Field(
        default=40.0, description="Weight of the rigidity penalty, relative to 1 for mutual information."
    )
    coarse_grid_spacing_mm: float | None = Field(
        default=85.0,
        ge=4,
        description="Control point spacing, in mm, of a preceding stage for posture changes that the rigidity "
        "penalty would not allow. null skips that stage.",
    )


class ChannelConfig(Channel):
    """An input channel and its preprocessing."""

    modality: Modality = Field(default="other", description="CT and PET intensities are calibrated.")
    normalization: NormalizationConfig = Field(default=NormalizationConfig(), description="Intensity normalization.")
    registration: RegistrationConfig | None = Field(default=None, description="Registration to the first channel.")


class InterpolationConfig(FrozenModel):
    """Spline interpolation without anti-aliasing, with the edge values continued."""

    order: Literal[0, 1, 3] = Field(description="Spline order: nearest neighbor, linear or cubic.")
    anisotropy_threshold: NonNegativeFloat | None = Field(
        description="Above this ratio of spacings, a single coarsest axis is interpolated separately. null: never."
    )
    coarse_axis_order: Literal[0, 1, 3] = Field(description="Spline order along that axis.")


class ResizeConfig(FrozenModel):
    """Preprocessing in index space, as in nnU-Net: reorient, crop to the non-zero voxels, normalize, then resize."""

    orientation: Annotated[str, Field(pattern="^[RLAPSI]{3}$")] | None = Field(
        description='Directions in which the axes of a training file point, fastest axis first, such as "RAS". '
        "null keeps each image's stored order."
    )
    has_2d_images: bool = Field(description="Whether the training images are 2D, and therefore have no orientation.")
    images: InterpolationConfig = Field(description="Interpolation of the images.")
    labels: InterpolationConfig = Field(description="Interpolation of the previous stage's labels in a cascade.")
    logits: InterpolationConfig = Field(description="Interpolation of the logits, back to the image's grid.")

    @property
    def is_orientation_unknown(self) -> bool:
        return self.orientation is None and not self.has_2d_images


class GridConfig(FrozenModel):
    """The grid of the network's input. Every other triple in a configuration follows its axis order."""

    axes: tuple[Axis, Axis, Axis] = Field(
        default=(0, 1, 2), description="Axis order: 0 is superior-inferior, 1 anterior-posterior, 2 left-right."
    )
    slice_axis_first: bool = Field(
        default=False, description="Whether each scan's own low-resolution axis comes first instead."
    )
    spacing: tuple[PositiveFloat, PositiveFloat, PositiveFloat] = Field(description="Target spacing, in mm.")
    keep_slice_spacing: bool = Field(default=False, description="Whether the first axis is never resampled.")
    spacing_tolerance: float = Field(
        default=1.0, ge=1, description="A spacing within this factor of the target is not resampled."
    )
    crop_size: tuple[PositiveInt, PositiveInt] | None = Field(
        default=None, description="Size, in voxels, to which the last two axes are center-cropped or padded."
    )
    resize: ResizeConfig | None = make_import_field(
        None, "If set, `axes` permutes the axes of the reoriented array, and logits are averaged, not probabilities."
    )

    @model_validator(mode="after")
    def _check_axes(self) -> Self:
        if sorted(self.axes) != [0, 1, 2]:
            raise ValueError(f"axes must hold 0, 1 and 2 once each, got {list(self.axes)}")
        return self
