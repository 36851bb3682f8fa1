"""Rules for the input channels: modality, intensity normalization and registration."""

import re
from collections.abc import Sequence

import numpy as np

from autoseg.core.dataset import Channel
from autoseg.core.errors import CaseError, InputError, raise_input_errors
from autoseg.core.names import has_mr_word, parse_modalities, split_words
from autoseg.planning.fingerprint import Fingerprint
from autoseg.preprocessing.normalization import has_air
from autoseg.schemas.plan import Plan
from autoseg.schemas.preprocessing import ChannelConfig, Modality, NormalizationConfig, RegistrationConfig

# The 99th percentile of a PET image is far below this in SUV, and far above it in Bq/ml.
_MAX_SUV = 200.0
_MAX_PET_GAIN = 4.0
# No tissue has a higher CT number, even with an offset of 1024.
_MAX_TISSUE_CT_VALUE = 4500.0
# nnU-Net selects the normalization by channel name. Its "CT" is handled like any other name of a CT.
_NNUNET_NORMALIZATIONS = {
    "nonorm": (NormalizationConfig(center=0, scale=1), "no normalization"),
    "rescale_to_0_1": (NormalizationConfig(min_max=True), "per-image scaling to [0, 1]"),
    "rgb_to_0_1": (NormalizationConfig(center=0, scale=255), "division by 255"),
    "zscore": (NormalizationConfig(), "per-image z-score"),
}
_TRANSFORM_TYPES = ("rigid", "deformable")
_PRESETS_WITH_MR_REGISTRATION = ("ren2021",)


def plan_channel(channel: Channel, fingerprint: Fingerprint) -> tuple[ChannelConfig, str]:
    """Return the channel's modality and normalization, and their rationale."""
    images = fingerprint.get_channel_fingerprints(channel.name).values()
    signal_percentiles = np.array([image.signal_percentiles for image in images])
    foreground_percentiles = np.array(
        [image.foreground_percentiles for image in images if image.foreground_percentiles] or signal_percentiles
    )
    modality = _infer_modality(channel.name, signal_percentiles, foreground_percentiles)
    if scheme := _find_nnunet_normalization(channel.name):
        modality, normalization, rationale = "other", scheme[0], f"{scheme[1]} (nnU-Net's meaning of this name)"
    elif modality == "ct":
        normalization = _plan_ct_normalization(foreground_percentiles)
        rationale = (
            f"global normalization with center {normalization.center:g}, scale {normalization.scale:g} and asinh "
            "(CT intensities are calibrated)"
        )
    elif modality == "pet":
        _check_suv_units(channel.name, fingerprint)
        scale = float(f"{max(np.median(foreground_percentiles[:, 50]) / 2, 0.5):.2g}")
        normalization = NormalizationConfig(center=0, scale=scale, asinh=True)
        rationale = f"global normalization with scale {scale:g} and asinh (PET intensities are in SUV)"
    elif parse_modalities(channel.name) == {"CT"}:
        normalization = _plan_global_normalization(foreground_percentiles, signal_percentiles)
        rationale = (
            f"global normalization with center {normalization.center:g}, scale {normalization.scale:g} and clipping "
            "(not in HU, but as in nnU-Net, the name CT means that intensities are calibrated)"
        )
    else:
        normalization, rationale = NormalizationConfig(), "per-image z-score (intensities are not calibrated)"
    config = ChannelConfig(
        name=channel.name,
        optional=channel.optional,
        pairing=channel.pairing,
        modality=modality,
        normalization=normalization,
    )
    return config, rationale


def compute_pet_gain(channel: ChannelConfig, fingerprint: Fingerprint) -> float | None:
    """Return the maximum gain augmentation of a PET channel, from the variation of foreground uptake between cases.

    Without it, the network overfits to the typical lesion SUV and misses lesions with low uptake.
    """
    median_uptakes = [
        image.foreground_percentiles[50]
        for image in fingerprint.get_channel_fingerprints(channel.name).values()
        if image.foreground_percentiles and image.foreground_percentiles[50] > 0
    ]
    if channel.modality != "pet" or not median_uptakes:
        return None
    low_uptake, high_uptake = np.percentile(median_uptakes, [5, 95])
    return round(float(min(np.sqrt(high_uptake / low_uptake), _MAX_PET_GAIN)), 1)


def find_matching_channels(query: str, channel_names: Sequence[str]) -> list[str]:
    """Match the full name, else a word (`MR` matches `MR_T1`), else the modality (`MR` matches `T1`)."""
    query = query.casefold()
    return (
        [name for name in channel_names if name.casefold() == query]
        or [name for name in channel_names if query in split_words(name)]
        or [name for name in channel_names if query in ("mr", "mri") and has_mr_word(name)]
    )


def apply_registration_option(plan: Plan, option: str | None, preset_name: str | None) -> Plan:
    """Set each channel's `registration` from `option`, the value of `--register`, or else from the preset."""
    channel_names = [channel.name for channel in plan.channels]
    if option is not None:
        configs = _parse_registration_option(option, channel_names, plan.source_channels or channel_names)
    elif preset_name in _PRESETS_WITH_MR_REGISTRATION and not has_mr_word(channel_names[0]):
        configs = {name: RegistrationConfig(group="MR") for name in channel_names if has_mr_word(name)}
    else:
        return plan
    return plan.replace(channels=[channel.replace(registration=configs.get(channel.name)) for channel in plan.channels])


def _find_nnunet_normalization(channel_name: str) -> tuple[NormalizationConfig, str] | None:
    """A repeated channel name has its index as a suffix."""
    name = channel_name.casefold()
    return _NNUNET_NORMALIZATIONS.get(name) or _NNUNET_NORMALIZATIONS.get(re.sub(r"_\d+$", "", name))


def _plan_global_normalization(
    foreground_percentiles: np.ndarray, signal_percentiles: np.ndarray
) -> NormalizationConfig:
    """As nnU-Net does for a CT, use the mean, standard deviation and central 99% of the foreground of all cases."""
    values = (foreground_percentiles[:, :-1] + foreground_percentiles[:, 1:]) / 2  # one per 1% of each case
    low, high = np.percentile(values, [0.5, 99.5])
    scale = values.std() if low < high else signal_percentiles.std() or 1.0
    return NormalizationConfig(
        center=float(f"{values.mean():.4g}"),
        scale=float(f"{scale:.4g}"),
        clip_range=(float(f"{low:.6g}"), float(f"{high:.6g}")) if low < high else None,
    )


def _infer_modality(name: str, signal_percentiles: np.ndarray, foreground_percentiles: np.ndarray) -> Modality:
    """Use the name if it is unambiguous; otherwise, air at -1000 HU in over 90% of the images identifies CT."""
    modalities = parse_modalities(name)
    # False for a CT that is already scaled to 0..1 or z-scored, and for a PET in SUV or Bq/ml.
    intensity_ranges: np.ndarray = signal_percentiles[:, 99] - signal_percentiles[:, 1]
    has_hounsfield_range = np.median(intensity_ranges) > 50
    has_hounsfield_range &= np.median(foreground_percentiles[:, 50]) < _MAX_TISSUE_CT_VALUE
    if modalities <= {"CT"} and (
        ("CT" in modalities and has_hounsfield_range) or np.mean([has_air(row) for row in signal_percentiles]) > 0.9
    ):
        return "ct"
    if "PET" in modalities and "MR" not in modalities and np.median(signal_percentiles[:, 99]) < _MAX_SUV:
        return "pet"
    return "other"


def _plan_ct_normalization(foreground_percentiles: np.ndarray) -> NormalizationConfig:
    """The linear range of asinh spans the foreground's contrast; air and bone are compressed instead of clipped."""
    center = float(np.median(foreground_percentiles[:, 50]))
    interquartile_ranges: np.ndarray = foreground_percentiles[:, 75] - foreground_percentiles[:, 25]
    scale = min(max(float(np.median(interquartile_ranges)), 50.0), 300.0)
    lower_bound = center - 1100 - max(0.0, center - float(np.median(foreground_percentiles[:, 5])))
    return NormalizationConfig(
        center=round(center), scale=round(scale), clip_range=(round(lower_bound), round(center + 2500)), asinh=True
    )


def _check_suv_units(channel_name: str, fingerprint: Fingerprint) -> None:
    raise_input_errors(
        [
            CaseError(
                case_name,
                "pet_not_in_suv",
                f"the 99th percentile of {channel_name} is {image.signal_percentiles[99]:.4g}, "
                f"but most cases are in SUV (at most {_MAX_SUV:g}). Convert it to SUV.",
            )
            for case_name, image in fingerprint.get_channel_fingerprints(channel_name).items()
            if image.signal_percentiles[99] > _MAX_SUV
        ]
    )


def _parse_registration_option(
    option: str, selected_names: Sequence[str], dataset_names: Sequence[str]
) -> dict[str, RegistrationConfig]:
    """Return a config per moving channel. `dataset_names` includes the channels that `--channels` excludes."""
    if option.strip().casefold() == "none":
        return {}
    configs: dict[str, RegistrationConfig] = {}
    for entry in map(str.strip, option.split(",")):
        group, separator, transform_type = entry.rpartition(":")
        if not separator or find_matching_channels(entry, dataset_names):
            group, transform_type = entry, "deformable"
        if transform_type not in _TRANSFORM_TYPES:
            raise InputError(
                f"--register {entry}: unknown transform type {transform_type!r}. "
                f"Choose from: {', '.join(_TRANSFORM_TYPES)}."
            )
        for name in _resolve_registration_group(group, dataset_names):
            if name in configs:
                raise InputError(f"--register {option}: {name} is listed twice. List each channel once.")
            configs[name] = RegistrationConfig.model_validate({"transform_type": transform_type, "group": group})
    reference_name = selected_names[0]
    if reference_name != dataset_names[0] and reference_name in configs:
        raise InputError(
            f"{reference_name} would be the reference channel, so it cannot be registered. "
            f"Add {dataset_names[0]} to --channels."
        )
    return {name: configs[name] for name in selected_names[1:] if name in configs}


def _resolve_registration_group(group: str, dataset_names: Sequence[str]) -> list[str]:
    members = []
    for query in [group] if find_matching_channels(group, dataset_names) else group.split("+"):
        if not (matches := find_matching_channels(query.strip(), dataset_names)):
            raise InputError(
                f"--register: there is no channel {query!r}. Choose from: {', '.join(dataset_names)}, or none."
            )
        members += matches
    if members == [dataset_names[0]]:
        raise InputError(f"--register: {members[0]} is the reference channel. List the channels to register to it.")
    return members
