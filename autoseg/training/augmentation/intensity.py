"""Intensity augmentation. This is the only module that imports batchgenerators.

On the host, batchgenerators transforms a channel's percentiles instead of its voxels, which yields a lookup table.
The device applies that table, followed by blur, noise and channel dropout.
"""

import math
import random
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np
import torch
from batchgenerators.augmentations.color_augmentations import (
    augment_brightness_additive,
    augment_brightness_multiplicative,
    augment_gamma,
)
from torch import Tensor

from autoseg.preprocessing.normalization import compute_percentiles
from autoseg.schemas.plan import ModelConfig
from autoseg.schemas.preprocessing import ChannelConfig
from autoseg.schemas.training import AugmentationConfig

_LOOKUP_TABLE_SIZE = 128
_SUBSAMPLE_VOXELS = 20_000
_NOISE_OFFSET_COUNT = 2**18
# The column count of each field of IntensityParameters, and of the lookup table's segments per unit of intensity.
_PARAMETER_SIZES = (2, _LOOKUP_TABLE_SIZE, 3, 1, 1, 1, 1)


class IntensityParameters(NamedTuple):
    """The intensity augmentation of one patch. Every array has one row per channel."""

    value_range: np.ndarray  # the channel's minimum and maximum
    lookup_table: np.ndarray  # the outputs for evenly spaced inputs in `value_range`
    blur_sigma: np.ndarray  # along each axis, in voxels
    noise_std: np.ndarray
    noise_start: np.ndarray  # the patch's first index in the precomputed noise buffer
    is_kept: np.ndarray  # False if the channel is missing or dropped

    def to_columns(self) -> np.ndarray:
        """Return a row per channel, with the columns of `_PARAMETER_SIZES`."""
        return np.column_stack([*self, (_LOOKUP_TABLE_SIZE - 1) / np.maximum(np.diff(self.value_range), 1e-6)])


class IntensityDistribution(NamedTuple):
    """The intensities of one channel of one case."""

    knots: np.ndarray  # the inputs of the lookup table, evenly spaced from the minimum to the maximum
    percentiles: np.ndarray


def compute_intensity_distributions(images: np.ndarray) -> list[IntensityDistribution]:
    distributions = []
    for image in images.reshape(len(images), -1):
        # NumPy's float16 comparisons are slow.
        minimum, maximum = map(float, torch.from_numpy(image.copy()).aminmax())
        subsample = image[:: len(image) // _SUBSAMPLE_VOXELS | 1].astype(np.float32)
        knots = np.linspace(minimum, maximum, _LOOKUP_TABLE_SIZE)
        distributions.append(IntensityDistribution(knots, np.array(compute_percentiles(subsample))))
    return distributions


def sample_intensity_parameters(
    distributions: list[IntensityDistribution],
    model_config: ModelConfig,
    config: AugmentationConfig,
    rng: np.random.Generator,
) -> IntensityParameters:
    strength, channel_count, min_sigma = config.intensity_strength, len(distributions), config.blur_min_sigma
    is_blurred = rng.random(channel_count) < config.blur_probability
    sigma = rng.uniform(min_sigma, min_sigma + config.blur_sigma_range * strength, (channel_count, 1))
    blur_sigma = is_blurred[:, None] * sigma * np.ones(3)
    if model_config.network.levels[0].kernel_size[0] == 1:  # the slices are already thick
        blur_sigma[:, 0] = 0
    elif rng.random() < config.slice_blur_probability:  # simulates thicker slices
        slice_sigma = rng.uniform(min_sigma, min_sigma + config.slice_blur_sigma_range * strength)
        blur_sigma[:, 0] = np.hypot(blur_sigma[:, 0], slice_sigma)
    channels = list(zip(distributions, model_config.channels, strict=True))
    lookup_tables = [_sample_lookup_table(distribution, channel, config, rng) for distribution, channel in channels]
    has_noise = rng.random(channel_count) < config.noise_probability
    noise_std = has_noise * rng.uniform(0, config.noise_max_std * strength, channel_count)
    noise_start = np.floor(rng.random(channel_count) * _NOISE_OFFSET_COUNT)
    is_kept = [
        not channel.optional or (distribution.knots.any() and rng.random() >= config.channel_dropout_probability)
        for distribution, channel in channels
    ]
    return IntensityParameters(
        value_range=np.array([distribution.knots[[0, -1]] for distribution in distributions]),
        lookup_table=np.array(lookup_tables),
        blur_sigma=blur_sigma if strength else np.zeros_like(blur_sigma),
        noise_std=noise_std,
        noise_start=noise_start,
        is_kept=np.array(is_kept),
    )


def _sample_lookup_table(
    distribution: IntensityDistribution, channel: ChannelConfig, config: AugmentationConfig, rng: np.random.Generator
) -> np.ndarray:
    """Apply gain, gamma and brightness transforms to the knots. The percentiles provide the image statistics."""
    if not config.intensity_strength:
        return distribution.knots
    values = np.concatenate(distribution)[None]
    if max_gain := config.channel_gains.get(channel.name):
        gain = max_gain ** rng.uniform(-1, 1)
        values = np.arcsinh(np.sinh(values) * gain) if channel.normalization.asinh else values * gain
    strength = config.intensity_strength
    if channel.normalization.scale is not None:  # calibrated intensities, as in CT and PET, vary less
        strength *= config.calibrated_strength_factor
    random.seed(int(rng.integers(2**32)))
    np.random.seed(rng.integers(2**32))
    if rng.random() < config.gamma_probability:
        before = values[0, _LOOKUP_TABLE_SIZE:].copy()
        gamma_range = (config.max_gamma**-strength, config.max_gamma**strength)
        values = augment_gamma(values, gamma_range, invert_image=rng.random() < config.gamma_inversion_probability)
        after = values[0, _LOOKUP_TABLE_SIZE:]
        values = (values - after.mean()) * (before.std() + 1e-6) / (after.std() + 1e-6) + before.mean()
    brightness_range = (config.max_brightness_factor**-strength, config.max_brightness_factor**strength)
    values = augment_brightness_multiplicative(values, brightness_range, per_channel=False)
    return augment_brightness_additive(values, 0, config.brightness_offset_std * strength)[0, :_LOOKUP_TABLE_SIZE]


@contextmanager
def preserve_global_rng_state() -> Iterator[None]:
    """Restore Python's and NumPy's global generators on exit, because batchgenerators draws from them."""
    python_state, numpy_state = random.getstate(), np.random.get_state()
    try:
        yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)


def _apply_lookup_tables(rows: Tensor, minimum: Tensor, scale: Tensor, tables: Tensor) -> Tensor:
    """Interpolate linearly between the entries of each row's table."""
    segment_count = tables.shape[1] - 1
    position = (rows - minimum).mul_(scale).clamp_(0, segment_count)
    segment = position.long().clamp_(0, segment_count - 1)
    return tables.gather(1, segment).addcmul_(tables.diff().gather(1, segment), position.sub_(segment))


class IntensityAugmenter:
    def __init__(self, patch_size: Sequence[int], device: torch.device) -> None:
        self.patch_size, self.device = patch_size, device
        # Noise that is drawn once, on the host, is cheap and identical on every device.
        generator = torch.Generator().manual_seed(0)
        noise = torch.randn(math.prod(patch_size) + _NOISE_OFFSET_COUNT, generator=generator).to(device)
        self.noise_rows = noise.unfold(0, math.prod(patch_size), 1)
        # On an accelerator, selecting rows would synchronize with the host and vary the operations between steps.
        self.skips_unchanged_rows = device.type == "cpu"

    def __call__(self, images: Tensor, parameters: Tensor, inside_weight: Tensor, padding_weight: Tensor) -> Tensor:
        """Augment `images` of shape (batch, channels, slices, voxels per slice).

        A row of `parameters` is a patch's flattened `IntensityParameters.to_columns()`.
        The result is `inside_weight` times the augmented image, plus `padding_weight` times the channel's minimum.
        """
        parameters = parameters.reshape(-1, sum(_PARAMETER_SIZES))  # one row per patch and channel
        value_range, tables, blur_sigma, noise_std, noise_start, is_kept, scale = parameters.split(
            _PARAMETER_SIZES, dim=1
        )
        rows = _apply_lookup_tables(images.reshape(len(parameters), -1), value_range[:, :1], scale, tables)
        if selected := self._select_rows(blur_sigma):
            rows[selected] = self._apply_blur(rows[selected], blur_sigma[selected])
        if selected := self._select_rows(noise_std):
            noise = self.noise_rows[noise_start[selected].flatten().long()]
            rows[selected] = rows[selected].addcmul_(noise, noise_std[selected])
        minimum, is_kept = (values.reshape(*images.shape[:2], 1, 1) for values in (value_range[:, 0], is_kept))
        return rows.view(images.shape).mul_(inside_weight).addcmul_(padding_weight, minimum).mul_(is_kept)

    def _select_rows(self, strengths: Tensor) -> list[int] | slice:
        return strengths.any(dim=1).nonzero().flatten().tolist() if self.skips_unchanged_rows else slice(None)

    def _apply_blur(self, rows: Tensor, sigmas: Tensor) -> Tensor:
        """A batched matrix product along each axis, so that every row can have a different Gaussian."""
        for size, sigma in zip(self.patch_size, sigmas.T.clamp(min=0.01), strict=True):
            indices = torch.arange(size, device=self.device)
            exponents = -0.5 * ((indices[:, None] - indices) / sigma[:, None, None]).square()
            # Weights near zero would be subnormal numbers, which are slow on a CPU.
            weights = exponents.masked_fill(exponents < -12, -torch.inf).softmax(dim=1)
            rows = (rows.unflatten(1, (size, -1)).mT @ weights).flatten(1)  # this also moves the axis to the end
        return rows
