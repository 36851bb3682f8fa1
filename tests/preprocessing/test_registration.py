import numpy as np
import pytest

from autoseg.core.errors import AutosegError
from autoseg.core.geometry import Volume
from autoseg.preprocessing.preprocessor import preprocess_case
from autoseg.preprocessing.registration import elastix, registrar
from autoseg.preprocessing.registration.cache import log_registration_failures, register_channel_sets, register_channels
from autoseg.preprocessing.registration.registrar import register_volumes
from autoseg.preprocessing.registration.transform import RegistrationResult, SpatialTransform
from autoseg.schemas.preprocessing import RegistrationConfig
from tests.support import STORAGE_ORDERS, get_world_coordinates, make_geometry, make_model_config, reorder_volume

DEFORMABLE = RegistrationConfig(iteration_count=40, sample_count=600, shrink_factors=(1,), grid_spacing_mm=30)
RIGID = DEFORMABLE.replace(transform_type="rigid")
GEOMETRY = make_geometry((24, 26, 28), (4, 4, 4), center=(100, -50, 300))
POINTS = get_world_coordinates(GEOMETRY)


def evaluate_phantom(points):
    """A pattern in [0, 1] inside a sphere of radius 45 mm, and -1 outside."""
    x, y, z = np.moveaxis(points - GEOMETRY.center, -1, 0)
    pattern = 0.5 + (np.sin(x / 7) * np.cos(y / 9) + np.sin(z / 8 + y / 20)) / 4
    return np.where(np.sqrt(x**2 + y**2 + z**2) < 45, pattern, -1)


def deform_points(points):
    return points + 5 * np.sin((points - GEOMETRY.center)[..., [1, 2, 0]] / 45 + [1, -1, 0])


def make_volume(geometry, contrast, motion=lambda points: points):
    values = evaluate_phantom(motion(get_world_coordinates(geometry)))
    return Volume(np.where(values < 0, 0, contrast(values)).astype(np.float32), geometry)


def make_translation_matrix(translation):
    matrix = np.eye(4)
    matrix[:3, 3] = translation
    return matrix


CT = make_volume(GEOMETRY, lambda values: 700 + 900 * values)
BODY_POINTS = POINTS[CT.array > 0]


def test_joint_registration_recovers_smooth_deformation(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    oblique_geometry = make_geometry((20, 30, 30), (5, 3.5, 3.5), (0, 10, 20), GEOMETRY.center)
    partial_geometry = make_geometry((30, 12, 30), (3.5, 5, 3.5), center=GEOMETRY.center + 10)
    oblique = make_volume(oblique_geometry, lambda values: 300 - 200 * values, deform_points)
    partial = make_volume(partial_geometry, lambda values: 1 + (2 * values - 1) ** 2, deform_points)
    transform = register_volumes(CT, [reorder_volume(oblique, *STORAGE_ORDERS[29]), partial], DEFORMABLE).transform
    initial_error_mm, final_error_mm = (
        np.linalg.norm(deform_points(points) - BODY_POINTS, axis=1).mean()
        for points in (BODY_POINTS, transform(BODY_POINTS))
    )
    assert initial_error_mm > 5
    assert final_error_mm < 1.2
    assert not list(tmp_path.iterdir())


def test_rigid_registration_is_accurate_and_deterministic():
    true_geometry = make_geometry(GEOMETRY.shape, (4, 4, 4), (5, -7, 6), GEOMETRY.center + np.array([6, -4, 5]))
    mr = Volume(make_volume(true_geometry, lambda values: 300 - 200 * values).array, GEOMETRY)
    first, second = (register_volumes(CT, [mr], RIGID).transform for _ in range(2))
    recovered_points = true_geometry.to_world(GEOMETRY.to_index(first(BODY_POINTS)))
    assert np.linalg.norm(recovered_points - BODY_POINTS, axis=1).max() < 1.5
    assert (first.matrix == second.matrix).all()


def test_resampling_matches_point_transform_with_nan_outside():
    source = make_geometry((60, 40, 50), (1.5, 2, 2), (10, 0, 20), GEOMETRY.center)
    field = np.moveaxis(deform_points(POINTS) - POINTS, -1, 0).astype(np.float32)
    deformation = SpatialTransform(np.eye(4), field, GEOMETRY)
    transform = SpatialTransform(make_translation_matrix([3, 0, -2])).compose_deformation(deformation)
    values = transform.resample_volume(Volume(get_world_coordinates(source) @ [1, 2, 3], source), GEOMETRY)
    mapped_points = deform_points(POINTS) + np.array([3, 0, -2])
    center_distance = np.abs(source.to_index(mapped_points) / source.shape - 0.5).max(axis=-1)
    is_inside, is_outside = center_distance < 0.45, center_distance > 0.52
    np.testing.assert_allclose(values[is_inside], mapped_points[is_inside] @ [1, 2, 3], atol=0.3)
    assert is_outside.any()
    assert np.isnan(values[is_outside]).all()


@pytest.mark.parametrize(
    ("matrix", "strain", "failure"),
    [
        (np.eye(4), -1.2, "folds (minimum Jacobian determinant -0.20)"),
        (make_translation_matrix([9, 0, 0]), 0, "mutual information fell"),
        (make_translation_matrix([0, 0, 62]), 0, "of the initial overlap"),
    ],
)
def test_invalid_transform_is_reported_and_discarded(monkeypatch, matrix, strain, failure):
    field = np.moveaxis((POINTS - GEOMETRY.center) * [strain, 0, 0], -1, 0).astype(np.float32)
    monkeypatch.setattr(registrar, "estimate_rigid_matrix", lambda *_: matrix)
    monkeypatch.setattr(registrar, "estimate_deformation", lambda *_: SpatialTransform(np.eye(4), field, GEOMETRY))
    moving = make_volume(GEOMETRY, lambda values: 2 - values)
    result = register_volumes(CT, [moving], DEFORMABLE.replace(coarse_grid_spacing_mm=None))
    assert result.transform is None
    assert failure in result.failure


@pytest.mark.parametrize(
    ("geometry", "failure"),
    [
        (GEOMETRY, "mutual information with the reference"),
        (make_geometry((1, 30, 30)), "at least 4 slices, got 1"),
        (make_geometry((9, 9, 9)), "overlaps the body in the reference in 0 voxels"),
    ],
)
def test_noise_single_slice_and_disjoint_images_are_not_registered(monkeypatch, geometry, failure):
    monkeypatch.setattr(registrar, "estimate_rigid_matrix", lambda *_: np.eye(4))
    noise = Volume(np.random.default_rng(0).random(geometry.shape, dtype=np.float32), geometry)
    assert failure in register_volumes(CT, [noise], RIGID).failure


def test_elastix_error_is_a_case_failure_but_a_crash_raises(monkeypatch):
    build_parameters, impossible = elastix._build_common_parameters, {"RequiredRatioOfValidSamples": [2]}
    monkeypatch.setattr(elastix, "_build_common_parameters", lambda *args: build_parameters(*args) | impossible)
    assert "Elastix failed (Too many samples map outside" in register_volumes(CT, [CT], RIGID).failure
    monkeypatch.setattr(elastix, "_build_common_parameters", lambda *args: {})
    with pytest.raises(AutosegError, match="Elastix exited with status 1"):
        register_volumes(CT, [CT], RIGID)


GROUPS = {"CT": "MR", "T1": "MR", "T2": "MR", "PET": "PET"}
VOLUMES = dict.fromkeys(GROUPS, CT)
CONFIG = make_model_config(
    channels=[
        {"name": name, "normalization": {"center": 0, "scale": 1}, "registration": {"group": group}}
        for name, group in GROUPS.items()
    ],
    grid={"spacing": [4, 4, 4]},
)


@pytest.fixture
def moving_counts(monkeypatch):
    """The number of moving images in each call of a mock registrar, which shifts T1 and T2 and fails on PET."""
    counts = []

    def register_mock(reference, moving, config):
        counts.append(len(moving))
        if len(moving) == 1:
            return RegistrationResult(None, "it folds")
        field = np.full((3, *GEOMETRY.shape), 2, np.float32)
        return RegistrationResult(SpatialTransform(make_translation_matrix([2, -2, -2]), field, GEOMETRY))

    monkeypatch.setattr(registrar, "register_volumes", register_mock)
    return counts


def test_group_shares_one_transform_and_failed_channel_is_not_moved(moving_counts, caplog):
    registrations = register_channels(VOLUMES, CONFIG.channels)
    ct, t1, t2, pet = preprocess_case(VOLUMES, CONFIG, registrations).images
    assert moving_counts == [2, 1]
    np.testing.assert_allclose([t1[..., :-1], t2[..., :-1]], [ct[..., 1:]] * 2, atol=0.1)
    np.testing.assert_array_equal(pet, ct)
    log_registration_failures(registrations, "case7")
    assert "case7: PET could not be registered: it folds" in caplog.text


def test_channel_sets_share_registrations(moving_counts):
    first, second, subset = register_channel_sets(VOLUMES, [CONFIG.channels, CONFIG.channels, CONFIG.channels[:3]])
    assert moving_counts == [2, 1]
    assert second == first
    assert subset == {"T1": first["T1"], "T2": first["T2"]}


def test_registrations_are_not_cached_in_global_state(moving_counts):
    for _ in range(2):
        register_channels(VOLUMES, CONFIG.channels)
    assert moving_counts == [2, 1, 2, 1]


def test_cache_hits_unless_file_is_corrupt_or_image_changed(moving_counts, tmp_path):
    computed, cached = (register_channels(VOLUMES, CONFIG.channels, tmp_path) for _ in range(2))
    assert moving_counts == [2, 1]
    assert cached["PET"].failure == "it folds"
    np.testing.assert_array_equal(
        preprocess_case(VOLUMES, CONFIG, cached).images, preprocess_case(VOLUMES, CONFIG, computed).images
    )

    for path in tmp_path.iterdir():
        path.write_bytes(path.read_bytes()[:200])
    register_channels(VOLUMES, CONFIG.channels, tmp_path)
    register_channels(VOLUMES | {"T2": Volume(CT.array + 1, GEOMETRY)}, CONFIG.channels, tmp_path)
    assert moving_counts == [2, 1, 2, 1, 2]


def test_preprocessing_without_planned_registration_raises():
    with pytest.raises(ValueError, match="no entry for channel T1"):
        preprocess_case(VOLUMES, CONFIG, {})
