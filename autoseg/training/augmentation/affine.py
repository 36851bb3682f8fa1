"""Sampling of a patch's position and spatial augmentation, as an affine from patch indices to case indices."""

from collections.abc import Sequence

import numpy as np
from scipy.spatial.transform import Rotation

from autoseg.schemas.plan import ModelConfig
from autoseg.schemas.training import AugmentationConfig

# The extent of a truncated field of view along each axis, relative to the patch size. From 1, the axis is unchanged.
_TRUNCATED_EXTENT_RANGE = (0.35, 1.25)


def get_input_patch_size(model_config: ModelConfig) -> tuple[int, int, int]:
    """Return the patch size including the context slices of a 2D network."""
    depth, height, width = model_config.training.patch_size
    return depth + 2 * model_config.network.context_slice_count, height, width


def is_augmentation_in_plane(model_config: ModelConfig) -> bool:
    """Whether spatial augmentation never interpolates between slices."""
    rotates_out_of_plane = any(any(stage.augmentation.rotation_degrees[1:]) for stage in model_config.training.stages)
    return model_config.network.spatial_dims == 2 or not rotates_out_of_plane


class AffineSampler:
    def __init__(self, model_config: ModelConfig, config: AugmentationConfig) -> None:
        self.config = config
        self.patch_size = np.array(model_config.training.patch_size)
        self.input_size = np.array(get_input_patch_size(model_config))
        self.target_spacing = np.array(model_config.grid.spacing)
        # A case within the spacing tolerance is predicted at its native spacing. Augmented patches are scaled around
        # the target spacing only if the zoom range includes that.
        self.uses_target_spacing = config.max_zoom >= model_config.grid.spacing_tolerance
        self.in_plane = is_augmentation_in_plane(model_config)

    def sample_center_near(self, location: np.ndarray, shape: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """Return a patch center near `location`. Like a sliding window, the patch may slightly exceed the image."""
        image_center = (shape - 1) / 2
        max_offset = np.maximum(image_center - (self.patch_size - 1) / 2, 0) + (self.patch_size - 1) / 8 * rng.random(3)
        center = location + rng.uniform(-1, 1, 3) * (self.patch_size - 1) / 4
        center = np.where(self.patch_size > 2 * image_center, image_center + rng.uniform(-1, 1, 3) * max_offset, center)
        return center.clip(image_center - max_offset, image_center + max_offset)

    def compute_grid_shape(self, shape: np.ndarray) -> np.ndarray:
        """Return the minimum number of patches along each axis that covers an image of `shape`."""
        return -(-shape // self.patch_size)

    def get_grid_center(self, patch_index: int, shape: np.ndarray) -> np.ndarray:
        """Return the center of a patch of that grid, by its flat index."""
        grid_shape = self.compute_grid_shape(shape)
        grid_index = np.array(np.unravel_index(patch_index, grid_shape))
        fraction = np.where(grid_shape > 1, grid_index / np.maximum(grid_shape - 1, 1), 0.5)
        return fraction * (shape - self.patch_size) + (self.patch_size - 1) / 2

    def sample_affine(
        self, center: np.ndarray, case_spacing: np.ndarray, flip_axes: Sequence[int], rng: np.random.Generator
    ) -> np.ndarray:
        """Return the (3, 4) matrix from the indices of the input patch to the indices of the case."""
        is_augmented = rng.random() < self.config.affine_probability
        linear, shift = self._sample_augmentation(case_spacing, rng) if is_augmented else (np.eye(3), np.zeros(3))
        if self.config.rotate_90:
            rotation = np.linalg.matrix_power([[1, 0, 0], [0, 0, -1], [0, 1, 0]], rng.integers(4))
            spacing = self.target_spacing if is_augmented and self.uses_target_spacing else case_spacing
            linear = linear @ (rotation * spacing / spacing[:, None])
        linear[:, list(flip_axes)] *= -1
        if self.in_plane:
            linear[0], shift[0] = [np.sign(linear[0, 0]), 0, 0], 0
        origin = center + shift - linear @ (self.input_size - 1) / 2
        # Integer positions avoid interpolation, which would make patches smoother than the images at inference.
        is_integer = [not is_augmented or (axis == 0 and self.in_plane) for axis in range(3)]
        return np.column_stack([linear, np.where(is_integer, origin.round(), origin)])

    def sample_field_of_view(self, affine: np.ndarray, shape: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """Return the first and last visible case index, as (2, 3). Truncation is centered, as small images are."""
        image_bounds = np.array([np.zeros(3), shape - 1])
        if not self.config.truncation_probability or rng.random() >= self.config.truncation_probability:
            return image_bounds
        extent = rng.uniform(*_TRUNCATED_EXTENT_RANGE, 3)
        radius = np.where((extent < 1) & (self.patch_size > 1), extent * self.patch_size / 2, np.inf)
        center = (affine @ [*(self.input_size - 1) / 2, 1]).clip(*image_bounds)
        return np.array([np.floor(center - radius), np.ceil(center + radius)]).clip(*image_bounds)

    def _sample_augmentation(self, case_spacing: np.ndarray, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        """Return a linear map and a shift, in voxels. Rotation, shear and zoom are defined in millimeters."""
        config = self.config
        angles = rng.uniform(-1, 1, 3) * config.rotation_degrees * ([1, 0, 0] if self.in_plane else [1, 1, 1])
        rotation = Rotation.from_euler("XYZ", angles, degrees=True).as_matrix()
        shear = np.eye(3)
        shear[1, 2] = np.tan(np.radians(rng.uniform(-1, 1) * config.shear_degrees))
        crop_fraction = rng.random(3) * config.crop_fraction
        base_spacing = self.target_spacing if self.uses_target_spacing else case_spacing
        spacing = base_spacing * config.max_zoom ** rng.uniform(-1, 1) * (1 - crop_fraction)
        shift = rng.uniform(-1, 1, 3) * (config.shift_fraction + crop_fraction / 2) * self.patch_size
        return rotation @ shear * spacing / case_spacing[:, None], shift
