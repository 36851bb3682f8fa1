"""Patch sampling, loading and augmentation, tested together on the resulting tensors."""

import numpy as np
import pytest
import torch
from scipy import ndimage

from autoseg.training.augmentation.spatial import SpatialAugmenter
from autoseg.training.data.loader import PatchLoader
from autoseg.training.data.sampler import PatchSampler
from tests.support import get_world_coordinates, make_geometry, make_model_config

CPU = torch.device("cpu")
LEFT_RIGHT_PAIR = [{"name": "L", "value": 1, "contralateral": "R"}, {"name": "R", "value": 2, "contralateral": "L"}]
SPATIAL_AUGMENTATION = {
    "mirror_axes": [0, 1, 2],
    "affine_probability": 0.7,
    "rotation_degrees": [40, 40, 40],
    "max_zoom": 1.3,
    "rotate_90": True,
    "shift_fraction": 0.05,
    "shear_degrees": 10,
    "crop_fraction": 0.2,
}


def load_patches(cases, config, steps, seed=0, resident=False, thread_count=0):
    """Return the images, targets and `annotated` flags of all patches in `steps`."""
    sampler, augmenter = PatchSampler(cases, config, seed), SpatialAugmenter(config, CPU)
    loader = PatchLoader(cases, config, CPU, resident)
    loader.thread_count = thread_count
    batches = [
        (*augmenter(batch), torch.tensor(np.array([patch.annotated for patch in batch.patches])))
        for batch in loader(map(sampler.sample_batch, steps))
    ]
    return [torch.cat(tensors) for tensors in zip(*batches, strict=True)]


def sample_specs(cases, config, steps, **options):
    sampler = PatchSampler(cases, config, 0, **options)
    return [spec for step in steps for spec in sampler.sample_batch(step)]


def make_random_labels(shape=(14, 20, 18)):
    return np.random.default_rng(0).integers(2, size=shape)


def make_random_image(shape):
    """One channel of values that the cache's float16 represents exactly."""
    return np.random.default_rng(0).normal(size=(1, *shape)).astype(np.float16).astype(np.float32)


def resample_with_scipy(array, spec):
    return ndimage.affine_transform(array, spec.affine, None, (12, 12, 12), order=1, mode="grid-constant")


def has_identity_lookup_table(spec):
    return np.allclose(spec.intensity.lookup_table[0], np.linspace(*spec.intensity.value_range[0], 128))


@pytest.mark.parametrize(("dimensions", "degrees"), [(2, [40, 0, 0]), (3, [40, 0, 0]), (3, [40, 40, 40])])
def test_images_and_labels_get_the_same_transform(make_case, dimensions, degrees):
    config = make_model_config(dimensions, augmentation=SPATIAL_AUGMENTATION | {"rotation_degrees": degrees})
    images, targets, _ = load_patches([make_case(make_random_labels(), spacing=(1.2, 0.9, 1.1))], config, range(20))
    target_slices = images[:, 0, 1:-1] if dimensions == 2 else images[:, 0]
    torch.testing.assert_close(target_slices.flatten(1), targets[:, 1], atol=1e-4, rtol=0)
    inside_weight = targets.sum(dim=1)
    assert inside_weight.max() < 1 + 1e-4
    assert 0.6 < inside_weight.mean() < 1


def test_rotation_is_isometric_in_millimeters(make_case):
    points = get_world_coordinates(make_geometry((16, 48, 48), (3, 1, 1)))
    sphere = np.linalg.norm(points, axis=-1) < 9
    augmentation = {"affine_probability": 1, "rotation_degrees": [90, 90, 90]}
    config = make_model_config(grid={"spacing": [3, 1, 1]}, patch_size=[16, 48, 48], augmentation=augmentation)
    for target in load_patches([make_case(sphere, spacing=(3, 1, 1))], config, range(4))[1][:, 1]:
        covariance = np.cov(points.reshape(-1, 3).T, aweights=target.clamp(min=0).numpy())
        assert np.ptp(np.sqrt(np.linalg.eigvalsh(covariance))) < 0.5


def test_left_right_flip_swaps_labels_and_annotated_flags(make_case):
    labels = np.zeros((12, 12, 12), int)
    labels[4:8, 4:8, 8:10] = 1
    config = make_model_config(structures=LEFT_RIGHT_PAIR, augmentation={"mirror_axes": [0, 1, 2]})
    case = make_case(labels, structure_count=2, annotated=[True, False])
    _, targets, annotated = load_patches([case], config, range(15))
    lateral_moments = (targets.unflatten(2, (12, 12, 12)).sum(dim=(2, 3)) * (torch.arange(12) - 5.5)).sum(dim=2)
    _, left_moments, right_moments = lateral_moments.T
    assert (left_moments >= 0).all()
    assert (right_moments <= 0).all()
    assert left_moments.any()
    assert right_moments.any()
    assert torch.equal(annotated[:, 1:], targets[:, 1:].any(dim=2))


def test_patch_depends_only_on_seed_and_index(make_case):
    cases = [make_case(make_random_labels()), make_case(make_random_labels((9, 30, 16)))]
    augmentation = SPATIAL_AUGMENTATION | {"intensity_strength": 1}
    config = make_model_config(augmentation=augmentation)
    images = load_patches(cases, config, range(6))[0]
    larger_batches = load_patches(cases, make_model_config(augmentation=augmentation, batch_size=4), [2, 0])[0]
    torch.testing.assert_close(larger_batches, torch.cat([images[8:], images[:4]]))
    assert not torch.allclose(images, load_patches(cases, config, range(6), seed=1)[0])


def test_foreground_oversampling_is_uniform_over_structures(make_case):
    common_labels = np.zeros((12, 60, 60), int)
    common_labels[5, 10, 10] = 1
    rare_labels = common_labels.copy()
    rare_labels[5, 50, 50] = 2
    cases = [make_case(labels, structure_count=2) for labels in [rare_labels] + [common_labels] * 9]
    config = make_model_config(structures=LEFT_RIGHT_PAIR, foreground_probability=0.8)
    contains_structure = load_patches(cases, config, range(100))[1][:, 1:].any(dim=2)
    assert contains_structure.float().mean(dim=0).tolist() == pytest.approx([0.4, 0.4], abs=0.1)


@pytest.mark.parametrize(("body_probability", "expected_fraction"), [(1, 1), (0, 0)])
def test_body_probability_sets_fraction_of_patches_in_body(make_case, body_probability, expected_fraction):
    labels = np.full((12, 90, 90), -1)
    labels[5, 45, 45] = 0  # the only body location
    config = make_model_config(foreground_probability=0, body_probability=body_probability)
    contains_body = load_patches([make_case(labels)], config, range(10))[1][:, 0].any(dim=1)
    assert contains_body.float().mean() == pytest.approx(expected_fraction, abs=0.15)


def test_ignored_voxels_have_no_target(make_case):
    labels = np.where(make_random_labels((12, 12, 12)), -1, 1)
    images, targets, _ = load_patches([make_case(labels)], make_model_config(), range(3))
    assert torch.equal(targets.sum(dim=1) > 0, images.flatten(1) > 0)


def test_channel_dropout_affects_only_optional_channels_and_missing_ones_stay_zero(make_case):
    channels = [{"name": "A"}, {"name": "B", "optional": True}, {"name": "C", "optional": True}]
    labels = make_random_labels()
    case = make_case(labels, np.stack([labels, labels, np.zeros_like(labels)]).astype(np.float32))
    augmentation = {"intensity_strength": 1, "channel_dropout_probability": 0.3}
    images = load_patches([case], make_model_config(channels=channels, augmentation=augmentation), range(60))[0]
    required, optional, missing = images.flatten(2).any(dim=2).float().mean(dim=0)
    assert required == 1
    assert optional == pytest.approx(0.7, abs=0.12)
    assert missing == 0


@pytest.mark.parametrize("degrees", [[40, 0, 0], [40, 40, 40]])
def test_patch_matches_scipy_linear_resampling(make_case, degrees):
    image = make_random_image((9, 20, 11))
    cases = [make_case(make_random_labels(image.shape[1:]), image)]
    config = make_model_config(augmentation=SPATIAL_AUGMENTATION | {"rotation_degrees": degrees})
    patches = load_patches(cases, config, range(5))[0]
    for spec, patch in zip(sample_specs(cases, config, range(5)), patches, strict=True):
        np.testing.assert_allclose(patch[0], resample_with_scipy(image[0], spec), atol=1e-4)


@pytest.mark.parametrize("dimensions", [2, 3])
def test_resident_and_prefetching_loaders_give_identical_patches(make_case, dimensions):
    cases = [make_case(make_random_labels((30, 25, 40))), make_case(make_random_labels((9, 30, 16)))]
    augmentation = {"intensity_strength": 1, "padding_probability": 0.5, "truncation_probability": 0.5}
    config = make_model_config(dimensions, augmentation=SPATIAL_AUGMENTATION | augmentation)
    expected = load_patches(cases, config, range(8))
    for options in ({"resident": True}, {"thread_count": 2}):
        assert all(map(torch.equal, expected, load_patches(cases, config, range(8), **options), strict=True))


def test_laterality_follows_handedness_with_rotate_90(make_case):
    labels = np.zeros((12, 12, 12), int)
    labels[5:7, 5:7, 8:10], labels[5:7, 5:7, 2:4] = 1, 2
    markers = np.zeros((2, 12, 12, 12), np.float32)  # superior and posterior; both are left-right symmetric
    markers[0, 8:10, 5:7, 5:7] = markers[1, 5:7, 8:10, 5:7] = 1
    config = make_model_config(
        structures=LEFT_RIGHT_PAIR,
        channels=[{"name": "A"}, {"name": "B"}],
        augmentation={"mirror_axes": [0, 1, 2], "rotate_90": True},
    )
    images, targets, _ = load_patches([make_case(labels, markers, structure_count=2)], config, range(20))
    masks = torch.cat([images.flatten(2), targets[:, 1:]], dim=1)
    superior, posterior, left, right = (masks @ torch.cartesian_prod(*[torch.arange(12.0)] * 3) / 8).unbind(1)
    center = (left + right) / 2
    assert (torch.stack([superior - center, posterior - center, left - center], dim=1).det() > 0).all()
    assert len((posterior - center).round().unique(dim=0)) == 4


def test_padding_has_minimum_intensity_and_background_label(make_case):
    case = make_case(np.ones((6, 6, 6), int), make_random_labels((1, 6, 6, 6)).astype(np.float32) + 2)
    images, targets, _ = load_patches([case], make_model_config(augmentation={"padding_probability": 1}), range(2))
    is_outside = targets[:, 1] == 0
    assert is_outside.sum() == 4 * (12**3 - 6**3)
    assert (images.flatten(1)[is_outside] == 2).all()
    assert (targets[:, 0][is_outside] == 1).all()


def test_truncated_patch_equals_patch_of_cropped_case(make_case):
    image = make_random_image((16, 30, 22))
    cases = [make_case(make_random_labels(image.shape[1:]), image)]
    config = make_model_config(augmentation=SPATIAL_AUGMENTATION | {"truncation_probability": 0.5})
    specs = sample_specs(cases, config, range(40))
    images, targets, _ = load_patches(cases, config, range(40))
    is_truncated = []
    for spec, patch, target in zip(specs, images[:, 0], targets, strict=True):
        view_mask = np.zeros(image.shape[1:])
        view_mask[tuple(slice(int(first), int(last) + 1) for first, last in spec.field_of_view.T)] = 1
        is_truncated.append(not view_mask.all())
        np.testing.assert_allclose(patch, resample_with_scipy(view_mask * image[0], spec), atol=1e-4)
        np.testing.assert_allclose(target.sum(dim=0).view(12, 12, 12), resample_with_scipy(view_mask, spec), atol=1e-4)
        assert target.sum() > 0
    assert 0.35 < np.mean(is_truncated) < 0.65


@pytest.mark.parametrize("stage_index", [0, 1])
def test_reduced_augmentation_skips_three_quarters_of_patches_but_keeps_mirroring(make_case, stage_index):
    augmentation = {"affine_probability": 1, "max_zoom": 1.3, "intensity_strength": 1, "mirror_axes": [2]}
    stage = {"steps": 200, "reduced_augmentation_fraction": 0.5, "augmentation": augmentation}
    config, first_step = make_model_config(**stage, later_stages=[stage]), 200 * stage_index
    cases, steps = [make_case(make_random_labels())], range(first_step, first_step + 200)
    specs = sample_specs(cases, config, steps, stage_index=stage_index, first_step=first_step)
    is_skipped = np.array([np.array_equal(np.abs(spec.affine[:, :3]), np.eye(3)) for spec in specs])
    assert is_skipped.tolist() == list(map(has_identity_lookup_table, specs))
    assert not is_skipped[:200].any()
    assert 0.65 < is_skipped[200:].mean() < 0.85
    assert {spec.affine[2, 2] for spec, skipped in zip(specs, is_skipped, strict=True) if skipped} == {-1, 1}


def test_lookup_table_is_monotonic_and_blur_is_gaussian(make_case):
    image = make_random_image((12, 12, 12))
    cases = [make_case(make_random_labels((12, 12, 12)), image)]
    config = make_model_config(augmentation={"intensity_strength": 1}, grid_sampling=True)
    specs = sample_specs(cases, config, range(25))
    assert any(spec.intensity.blur_sigma.any() for spec in specs)
    assert any(spec.intensity.noise_std.any() for spec in specs)
    for spec, patch in zip(specs, load_patches(cases, config, range(25))[0], strict=True):
        value_range, lookup_table, blur_sigma, noise_std, *_ = (array[0] for array in spec.intensity)
        knots = np.linspace(*value_range, len(lookup_table))
        assert (np.diff(lookup_table) > 0).all()
        assert np.abs(lookup_table - knots).max() > 1e-3
        mapped = np.interp(image[0], knots, lookup_table)
        expected = ndimage.gaussian_filter(mapped, blur_sigma, mode="constant")
        expected /= ndimage.gaussian_filter(np.ones_like(mapped), blur_sigma, mode="constant")
        assert (patch[0].numpy() - expected).std() == pytest.approx(noise_std, rel=0.1, abs=1e-3)


def test_intensity_hyperparameters_are_read_from_the_plan(make_case):
    augmentation = {
        "intensity_strength": 1,
        "blur_probability": 1,
        "blur_min_sigma": 2,
        "blur_sigma_range": 0,
        "slice_blur_probability": 0,
        "noise_probability": 0,
        "gamma_probability": 0,
        "max_brightness_factor": 1,
        "brightness_offset_std": 0,
    }
    for spec in sample_specs(
        [make_case(make_random_labels())], make_model_config(augmentation=augmentation), range(20)
    ):
        assert (spec.intensity.blur_sigma == 2).all()
        assert not spec.intensity.noise_std.any()
        assert has_identity_lookup_table(spec)


def test_grid_sampling_covers_case_every_epoch_and_oversamples_foreground(make_case):
    labels = np.zeros((12, 30, 40), int)
    labels[6, 20, 30] = 1
    pixel_indices = np.arange(1, 30 * 40 + 1, dtype=np.float32).reshape(1, 1, 30, 40).repeat(12, axis=1)
    config, foreground_patch_count = make_model_config(grid_sampling=True, patches_per_case=20), 20 - 12
    for epoch_steps in (range(10), range(10, 20)):
        images, targets, _ = load_patches([make_case(labels, pixel_indices)], config, epoch_steps)
        assert set(images.round().unique().tolist()) >= set(range(1, 1201))
        assert foreground_patch_count < targets[:, 1].any(dim=1).sum() <= foreground_patch_count + 4


@pytest.mark.parametrize(("spacing_tolerance", "expected_scale"), [(1.0, 1 / 1.3), (1.4, 1.0)])
def test_affine_augmentation_keeps_inference_spacing(make_case, spacing_tolerance, expected_scale):
    config = make_model_config(grid={"spacing_tolerance": spacing_tolerance}, augmentation={"affine_probability": 1})
    spec, _ = sample_specs([make_case(make_random_labels(), spacing=(1.3, 1.3, 1.3))], config, [0])
    assert spec.affine[2, 2] == pytest.approx(expected_scale)
