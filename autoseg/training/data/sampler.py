"""Sampling of training patches. Patch `i` is a function of the seed and `i` only, and drawing it reads no voxels."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from autoseg.networks.unet import OutputLayout
from autoseg.preprocessing.cache import CachedCase
from autoseg.schemas.plan import ModelConfig
from autoseg.training.augmentation.affine import AffineSampler
from autoseg.training.augmentation.intensity import (
    IntensityParameters,
    compute_intensity_distributions,
    sample_intensity_parameters,
)

_BODY_CLASS_INDEX = -1  # in CachedCase.class_locations


class PatchSpec(NamedTuple):
    case_index: int
    input_size: np.ndarray  # including context slices
    affine: np.ndarray  # (3, 4): from patch indices to case indices
    output_permutation: np.ndarray  # per output channel, the channel whose labels it gets after flipping
    annotated: np.ndarray  # a boolean per output channel
    is_padded: bool  # outside the field of view: the minimum intensity and background, instead of zero and ignored
    intensity: IntensityParameters
    field_of_view: np.ndarray  # (2, 3): the first and last case index that count as inside the image


class PatchSampler:
    def __init__(
        self,
        cases: Sequence[CachedCase],
        model_config: ModelConfig,
        seed: int,
        stage_index: int = 0,
        first_step: int = 0,
    ) -> None:
        self.cases, self.model_config, self.seed, self.first_step = cases, model_config, seed, first_step
        self.config = model_config.training
        self.stage = self.config.stages[stage_index]
        self.output_layout = OutputLayout(model_config)
        self.structure_channels = [
            self.output_layout.structure_channels[structure.name] for structure in model_config.structures
        ]
        augmentation = self.stage.augmentation
        reduced_augmentation = augmentation.replace(affine_probability=0, intensity_strength=0)
        # By whether batch normalization is frozen: the samplers with full and with reduced augmentation.
        self.affine_samplers = {
            is_frozen: (AffineSampler(config, augmentation), AffineSampler(config, reduced_augmentation))
            for is_frozen, config in ((False, model_config.to_initial_config(stage_index)), (True, model_config))
        }
        self.grid_sampler, _ = self.affine_samplers[True]
        self.shapes = np.array([case.labels.shape[1:] for case in cases])
        self.class_locations = np.array([case.class_locations for case in cases])
        self.has_structure = self.class_locations[:, :-1, 0, 0] >= 0  # (cases, structures)
        self.intensity_distributions = [compute_intensity_distributions(case.images) for case in cases]
        self.grid_patch_counts = self.grid_sampler.compute_grid_shape(self.shapes).prod(axis=1)
        # An epoch is a permutation of slots. Case `i` has the consecutive slots that end at slot_ends[i].
        slot_counts = (self.config.patches_per_case or self.grid_patch_counts) if self.config.grid_sampling else 1
        self.slot_ends = np.cumsum(np.broadcast_to(slot_counts, len(cases)))

    def sample_batch(self, step: int, partition: slice = slice(None)) -> list[PatchSpec]:
        """Return the patches of a step, or one rank's `partition` of them."""
        batch_size = self.config.batch_size
        return [self._sample_patch(index) for index in range(step * batch_size, (step + 1) * batch_size)[partition]]

    def _sample_patch(self, index: int) -> PatchSpec:
        rng = np.random.default_rng([self.seed, index])
        epoch_length = int(self.slot_ends[-1])
        epoch, position = divmod(index, epoch_length)
        slot = _get_epoch_permutation(self.seed, epoch, epoch_length)[position]
        case_index = int(np.searchsorted(self.slot_ends, slot, side="right"))
        stage_step = index // self.config.batch_size - self.first_step
        affine_sampler, reduced_affine_sampler = self.affine_samplers[self.stage.is_batch_norm_frozen(stage_step)]
        if self.config.grid_sampling:
            center = self._sample_grid_center(case_index, int(self.slot_ends[case_index] - 1 - slot), rng)
        else:
            case_index, location = self._sample_location(case_index, rng)
            center = affine_sampler.sample_center_near(location, self.shapes[case_index], rng)
        case, augmentation = self.cases[case_index], self.stage.augmentation
        flip_axes = [axis for axis in augmentation.mirror_axes if rng.random() < 0.5]
        output_permutation = np.array(self.output_layout.get_flip_permutation(flip_axes))
        annotated = np.ones(self.output_layout.channel_count, dtype=bool)
        annotated[self.structure_channels] = case.annotated
        if self.stage.is_augmentation_reduced(stage_step) and rng.random() < self.stage.skip_augmentation_probability:
            affine_sampler = reduced_affine_sampler
        affine = affine_sampler.sample_affine(center, case.spacing, flip_axes, rng)
        return PatchSpec(
            case_index=case_index,
            input_size=affine_sampler.input_size,
            affine=affine,
            output_permutation=output_permutation,
            annotated=annotated[output_permutation],
            is_padded=rng.random() < augmentation.padding_probability,
            intensity=sample_intensity_parameters(
                self.intensity_distributions[case_index], self.model_config, affine_sampler.config, rng
            ),
            field_of_view=affine_sampler.sample_field_of_view(affine, self.shapes[case_index], rng),
        )

    def _sample_location(self, case_index: int, rng: np.random.Generator) -> tuple[int, np.ndarray]:
        """Return a case index and a voxel index, with foreground oversampling that is uniform over structures.

        If the case does not contain the drawn structure, a case that does replaces it. The remaining patches are
        mostly in the body, because air is learned quickly.
        """
        class_index = _BODY_CLASS_INDEX
        if self.has_structure.any() and rng.random() < self.config.foreground_probability:
            class_index = int(rng.choice(np.flatnonzero(self.has_structure.any(axis=0))))
            if not self.has_structure[case_index, class_index]:
                case_index = int(rng.choice(np.flatnonzero(self.has_structure[:, class_index])))
        location = rng.choice(self.class_locations[case_index, class_index])
        if class_index == _BODY_CLASS_INDEX and (location[0] < 0 or rng.random() > self.config.body_probability):
            location = rng.integers(self.shapes[case_index])
        return case_index, location

    def _sample_grid_center(self, case_index: int, slot: int, rng: np.random.Generator) -> np.ndarray:
        """A case's first slots are the grid of patches that covers it, and the others are foreground patches."""
        shape, grid_patch_count = self.shapes[case_index], self.grid_patch_counts[case_index]
        grid_fits_epoch = self.config.patches_per_case is None or grid_patch_count < self.config.patches_per_case
        if grid_fits_epoch and slot < grid_patch_count:
            return self.grid_sampler.get_grid_center(slot, shape)
        structure_indices = np.flatnonzero(self.has_structure[case_index])
        if not structure_indices.size or (not grid_fits_epoch and rng.random() < self.config.grid_patch_probability):
            return self.grid_sampler.get_grid_center(int(rng.integers(grid_patch_count)), shape)
        location = rng.choice(self.class_locations[case_index, rng.choice(structure_indices)])
        return self.grid_sampler.sample_center_near(location, shape, rng)


@functools.lru_cache(maxsize=2)
def _get_epoch_permutation(seed: int, epoch: int, epoch_length: int) -> np.ndarray:
    return np.random.default_rng([seed, epoch, 1]).permutation(epoch_length)
