"""Intensity statistics that do not depend on a file's storage order, and intensity normalization."""

import math

import numpy as np

from autoseg.core.geometry import Geometry, Volume
from autoseg.schemas.preprocessing import ClaheConfig, NormalizationConfig

_SUBSAMPLE_VOXELS = 200_000
_CLAHE_SUBSAMPLE_VOXELS = 2**20
_UINT16_MAX = np.iinfo(np.uint16).max


def subsample_volume(volume: Volume) -> Volume:
    """Return every n-th voxel along each axis, in anatomical order, as float32."""
    anatomical = volume.to_anatomical()
    axis_count = max(1, sum(size > 1 for size in anatomical.array.shape))
    stride = math.ceil((anatomical.array.size / _SUBSAMPLE_VOXELS) ** (1 / axis_count))
    array = anatomical.array[::stride, ::stride, ::stride].astype(np.float32)
    affine = anatomical.geometry.affine * [stride, stride, stride, 1]
    return Volume(array, Geometry(array.shape, affine))


def compute_percentiles(values: np.ndarray) -> tuple[float, ...]:
    """Return percentiles 0 to 100, rounded to six significant digits."""
    sorted_values = np.sort(values, axis=None)
    indices = np.linspace(0, sorted_values.size - 1, 101).round().astype(int)
    return tuple(float(f"{value:.6g}") for value in sorted_values[indices])


def compute_signal_percentiles(values: np.ndarray) -> tuple[float, ...]:
    """Return the percentiles of the values above the minimum, which is padding in many images."""
    signal = values[values > values.min()]
    return compute_percentiles(signal if signal.size else values)


def estimate_tissue_threshold(values: np.ndarray) -> float:
    """Return an intensity that approximately separates the body from the surrounding air."""
    low, high = np.percentile(values, [1, 99])
    return float(values.clip(low, high).mean() + low) / 2 if low >= -1100 else -500.0


def has_air(percentiles: np.ndarray) -> bool:
    """Whether the percentiles range from air to tissue in Hounsfield units."""
    return bool(percentiles[1] < -800 and -200 < percentiles[99] < 4000)


def normalize_intensities(values: np.ndarray, config: NormalizationConfig) -> np.ndarray:
    """Normalize in place. NaN marks voxels outside the channel's field of view, and is preserved."""
    if config.clip_range:
        np.clip(values, *config.clip_range, out=values)
    if config.clahe:
        _apply_clahe(values, config.clahe)
    center, scale = config.center, config.scale
    if config.min_max:
        center = float(np.nanmin(values))
        scale = float(np.nanmax(values)) - center or 1.0
    if center is None or scale is None:
        included = values[~np.isnan(values)] if config.include_background else _exclude_padding(values)
        center = float(included.mean(dtype=np.float64)) if included.size else 0.0
        scale = float(included.std(dtype=np.float64)) if included.size else 0.0
        scale = scale if scale > 1e-6 * abs(center) else abs(center) or 1.0
    values -= center
    values /= scale
    return np.arcsinh(values, out=values) if config.asinh else values


def estimate_padding_value(values: np.ndarray) -> float:
    """Return an upper bound on padding: the minimum, plus the rounding error of resampling."""
    minimum = np.fmin.reduce(values, axis=None)
    return float(minimum + 1e-5 * abs(minimum))


def _exclude_padding(values: np.ndarray) -> np.ndarray:
    """A masked or padded background carries no information about the intensity scale."""
    return values[values > estimate_padding_value(values)]


def _apply_clahe(values: np.ndarray, config: ClaheConfig) -> None:
    """Equalize each slice in place, into [0, 1]. All slices use one input range, robust to padding and metal."""
    from skimage.exposure import equalize_adapthist

    signal = _exclude_padding(values)
    if not signal.size:
        return
    low, high = np.percentile(signal[:: signal.size // _CLAHE_SUBSAMPLE_VOXELS + 1], [0.5, 99.9])
    if high <= low:  # a binary image
        low = np.nanmin(values)
    tile_size = [max(1, size // config.tile_count) for size in values.shape[1:]]
    for plane in values:
        gray = (np.nan_to_num((plane - low) / (high - low)).clip(0, 1) * _UINT16_MAX).astype(np.uint16)
        if gray.any():
            # scikit-image rescales each slice to its min and max, which would amplify the noise in a slice of air.
            # An extra row with a black and a white pixel fixes that range.
            gray = np.pad(gray, ((0, 1), (0, 0)), mode="edge")
            gray[-1, 0], gray[-1, -1] = 0, _UINT16_MAX
            gray = equalize_adapthist(gray, tile_size, config.clip_limit, config.bin_count)[:-1]
        np.copyto(plane, gray, where=~np.isnan(plane))
