"""The keys of nnU-Net's plans.json that affect prediction. Every class or function name must be in a fixed list."""

from typing import Annotated, Any, Literal, Self

from pydantic import AliasChoices, BeforeValidator, ConfigDict, Field, PositiveFloat, PositiveInt, model_validator

from autoseg.core.errors import InputError
from autoseg.core.records import FrozenModel
from autoseg.schemas.network import Axis

_MAX_STAGE_COUNT = 16
_NULL_AS_EMPTY = BeforeValidator(lambda value: value or {})
_Count = Annotated[int, Field(ge=1, le=64)]
_Sizes = Annotated[tuple[PositiveInt, ...], Field(min_length=2, max_length=3)]


def _create_name_validator(*names: str) -> BeforeValidator:
    """Accept a qualified name from PyTorch or dynamic-network-architectures, or a plain one. Return the plain one."""

    def get_name(value: object) -> str:
        module, _, name = str(value).rpartition(".")
        if name not in names or module.partition(".")[0] not in ("", "torch", "dynamic_network_architectures"):
            raise ValueError(f"{value} is not supported; the supported names are {', '.join(names)}")
        return name

    return BeforeValidator(get_name)


_NETWORK_NAME_VALIDATOR = _create_name_validator("PlainConvUNet", "ResidualEncoderUNet")


class NnunetSchema(FrozenModel):
    """Most of nnU-Net's keys concern training, so unknown ones are ignored."""

    model_config = ConfigDict(extra="ignore")


class _NormArguments(FrozenModel):
    eps: PositiveFloat = 1e-5
    affine: bool | None = None
    momentum: float | None = None


class _ActivationArguments(FrozenModel):
    negative_slope: float = 0.01
    inplace: bool = False


class NetworkArguments(FrozenModel):
    """An unknown argument could change the network without changing its tensors, so it is an error."""

    n_stages: int = Field(ge=2, le=_MAX_STAGE_COUNT)
    features_per_stage: tuple[PositiveInt, ...]
    conv_op: Annotated[str, _create_name_validator("Conv2d", "Conv3d")]
    kernel_sizes: tuple[_Sizes, ...]
    strides: tuple[_Sizes, ...]
    n_conv_per_stage: tuple[_Count, ...] = Field(
        validation_alias=AliasChoices("n_conv_per_stage", "n_blocks_per_stage")
    )
    n_conv_per_stage_decoder: tuple[_Count, ...]
    conv_bias: bool = False
    norm_op: Annotated[str, _create_name_validator("InstanceNorm2d", "InstanceNorm3d", "BatchNorm2d", "BatchNorm3d")]
    norm_op_kwargs: Annotated[_NormArguments, _NULL_AS_EMPTY] = _NormArguments()
    dropout_op: str | None = None  # inactive in prediction
    dropout_op_kwargs: dict[str, Any] | None = None
    nonlin: Annotated[str, _create_name_validator("LeakyReLU", "ReLU")]
    nonlin_kwargs: Annotated[_ActivationArguments, _NULL_AS_EMPTY] = _ActivationArguments()
    nonlin_first: Literal[False] = False

    @model_validator(mode="after")
    def _check_lengths(self) -> Self:
        per_stage = self.features_per_stage, self.kernel_sizes, self.strides, self.n_conv_per_stage
        if {*map(len, per_stage), len(self.n_conv_per_stage_decoder) + 1} != {self.n_stages}:
            raise ValueError(f"each list must have n_stages={self.n_stages} entries, and the decoder's one fewer")
        return self


class _Architecture(NnunetSchema):
    network_class_name: Annotated[str, _NETWORK_NAME_VALIDATOR]
    arch_kwargs: NetworkArguments

    @model_validator(mode="before")
    @classmethod
    def _check_class_first(cls, content: Any) -> Any:
        """Another class has other arguments, whose errors would hide its name."""
        if isinstance(content, dict):
            _NETWORK_NAME_VALIDATOR.func(content.get("network_class_name"))  # type: ignore[call-arg]
        return content


class ResamplingArguments(NnunetSchema):
    """The arguments of either resampling function. The defaults are nnU-Net's."""

    order: Literal[0, 1, 3] = 3
    order_z: Literal[0, 1, 3] = 0
    force_separate_z: bool | None = False
    separate_z_anisotropy_threshold: PositiveFloat = 3
    mode: Literal["linear"] = "linear"
    aniso_axis_mode: Literal["nearest-exact"] = "nearest-exact"


_ResamplingFunction = Annotated[
    str, _create_name_validator("resample_data_or_seg_to_shape", "resample_torch_fornnunet")
]
_NormalizationScheme = Annotated[
    str,
    _create_name_validator(
        "CTNormalization", "ZScoreNormalization", "NoNormalization", "RescaleTo01Normalization", "RGBTo01Normalization"
    ),
]


class NnunetConfiguration(NnunetSchema):
    preprocessor_name: Annotated[str, _create_name_validator("DefaultPreprocessor")]
    patch_size: _Sizes
    spacing: tuple[PositiveFloat, ...]
    normalization_schemes: tuple[_NormalizationScheme, ...]
    use_mask_for_norm: tuple[bool, ...]
    resampling_fn_data: _ResamplingFunction
    resampling_fn_data_kwargs: ResamplingArguments
    resampling_fn_seg: _ResamplingFunction
    resampling_fn_seg_kwargs: ResamplingArguments
    resampling_fn_probabilities: _ResamplingFunction
    resampling_fn_probabilities_kwargs: ResamplingArguments
    architecture: _Architecture
    previous_stage: str | None = None


class _OldArchitecture(NnunetSchema):
    """The keys that describe the network before nnU-Net 2.3.1."""

    UNet_class_name: str
    UNet_base_num_features: int
    unet_max_num_features: int
    n_conv_per_stage_encoder: tuple[int, ...] = Field(max_length=_MAX_STAGE_COUNT)
    n_conv_per_stage_decoder: tuple[int, ...]
    conv_kernel_sizes: tuple[_Sizes, ...]
    pool_op_kernel_sizes: tuple[_Sizes, ...]
    patch_size: _Sizes

    def to_current_format(self) -> dict[str, Any]:
        stage_count, dims = len(self.n_conv_per_stage_encoder), len(self.patch_size)
        feature_counts = [
            min(self.UNet_base_num_features << stage, self.unet_max_num_features) for stage in range(stage_count)
        ]
        arguments = {
            "n_stages": stage_count,
            "features_per_stage": feature_counts,
            "conv_op": f"Conv{dims}d",
            "kernel_sizes": self.conv_kernel_sizes,
            "strides": self.pool_op_kernel_sizes,
            "n_conv_per_stage": self.n_conv_per_stage_encoder,
            "n_conv_per_stage_decoder": self.n_conv_per_stage_decoder,
            "conv_bias": True,
            "norm_op": f"InstanceNorm{dims}d",
            "norm_op_kwargs": {"affine": True},
            "nonlin": "LeakyReLU",
        }
        return {"network_class_name": self.UNet_class_name, "arch_kwargs": arguments}


class IntensityProperties(NnunetSchema):
    # A channel without foreground has NaN here, which matters only to CTNormalization.
    model_config = ConfigDict(allow_inf_nan=True)

    mean: float
    std: float
    percentile_00_5: float
    percentile_99_5: float


class NnunetPlans(NnunetSchema):
    image_reader_writer: Annotated[
        str,
        _create_name_validator(
            "SimpleITKIO",
            "SimpleITKIOWithReorient",
            "NibabelIO",
            "NibabelIOWithReorient",
            "NaturalImage2DIO",
            "Tiff3DIO",
        ),
    ]
    label_manager: Annotated[str, _create_name_validator("LabelManager")] = "LabelManager"
    transpose_forward: tuple[Axis, Axis, Axis]
    original_median_spacing_after_transp: tuple[float, float, float]
    foreground_intensity_properties_per_channel: dict[int, IntensityProperties] = Field(
        validation_alias=AliasChoices(
            "foreground_intensity_properties_per_channel", "foreground_intensity_properties_by_modality"
        )
    )
    configurations: dict[str, dict[str, Any]]

    def resolve_configuration(self, name: str, source: object) -> NnunetConfiguration:
        """Follow `inherits_from`. `source` names plans.json in error messages."""
        content: dict[str, Any] = {}
        visited_names, current_name = [], name
        while current_name:
            if current_name in visited_names or current_name not in self.configurations:
                raise InputError(
                    f"{source} has no configuration {current_name}, or it inherits from itself. "
                    "Restore the file that nnU-Net wrote."
                )
            visited_names.append(current_name)
            content = self.configurations[current_name] | content
            current_name = str(self.configurations[current_name].get("inherits_from") or "")
        source = f"The configuration {name} in {source}"
        if "architecture" not in content:
            content["architecture"] = _OldArchitecture.from_dict(content, source).to_current_format()
        return NnunetConfiguration.from_dict(content, source)
