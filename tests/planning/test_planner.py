import json
import math
import re

import numpy as np
import pytest
import torch

from autoseg.core.errors import CaseError, InputError
from autoseg.networks.unet import UNet
from autoseg.planning.rationale import remove_channel_rationale
from autoseg.schemas.plan import Plan
from autoseg.schemas.task import BUILT_IN_PROFILES
from tests.planning.fingerprints import (
    CT_PERCENTILES,
    POSITIVE_PERCENTILES,
    make_fingerprint,
    make_structure,
    plan_fingerprint,
)

RATIONALE_KEYS = {
    "spacing",
    "patch size",
    "batch size",
    "feature count",
    "depth",
    "foreground oversampling",
    "loss",
    "steps",
}
LEFT, RIGHT = make_structure(offset=(0, 30, 60)), make_structure(offset=(0, 30, -60))


def assert_plan_is_valid(plan, fingerprint, profile):
    for name, configuration in plan.configurations.items():
        network, training, grid = configuration.network, configuration.training, configuration.grid
        axes = slice(-network.spatial_dims, None)
        spacing_ratio = grid.spacing / np.median(fingerprint.spacings, axis=0)[list(grid.axes)]
        image_shape = np.median(fingerprint.shapes * fingerprint.spacings, axis=0)[list(grid.axes)] / grid.spacing
        patch_size = np.array(training.patch_size)
        assert len(network.levels) - 1 in (3, 4)
        assert (spacing_ratio > 0.99)[axes].all()
        assert (spacing_ratio < 4.5)[axes].all()
        assert (patch_size <= image_shape + network.size_divisor)[axes].all()
        assert (patch_size / network.size_divisor >= 3)[axes].all()
        assert patch_size.prod() >= min(image_shape[axes].prod() / 2, 48**3 if name == "3d" else 128**2)
        assert training.batch_size >= 2
        assert training.total_steps >= 3000
        assert plan.estimates[name].memory_gb <= BUILT_IN_PROFILES[profile].memory_gb
        assert plan.estimates[name].seconds <= 6.01 * 3600
        spacing = np.array(grid.spacing)
        for level in network.levels:
            spacing = spacing * level.stride
            is_coarse = spacing >= 2 * spacing[axes].min()
            assert (np.array(level.kernel_size) == np.where(is_coarse, 1, 3))[axes].all()
        with torch.device("meta"):
            input_shape = (1, len(plan.channels), patch_size[0] + 2 * network.context_slice_count, *patch_size[1:])
            logits = UNet.from_config(plan.get_model_config(name))(torch.empty(input_shape))
        assert logits.shape[2:] == training.patch_size
        assert plan.rationale[name].keys() >= RATIONALE_KEYS


def plan_small_volumes(case_count, budget):
    fingerprint = make_fingerprint({"organ": make_structure(12)}, [(40, 40, 40)] * case_count, [(1, 1, 1)] * case_count)
    return plan_fingerprint(fingerprint, "laptop", budget).configurations["3d"]


@pytest.mark.real_data
def test_public_geometries_yield_valid_plans_for_all_profiles(real_data):
    datasets = json.loads((real_data.parent / "reference" / "public_dataset_geometries.json").read_text())
    assert len(datasets) >= 14
    for name, entry in datasets.items():
        # The file has no structure sizes, so each structure is assumed to span a fifth of the image.
        extent = np.median(np.multiply(entry["shapes"], entry["spacings"]), axis=0) / 5
        structure_names = entry.get("labels", ["background", "organ"])[1:]
        structures = dict.fromkeys(structure_names, make_structure(np.maximum(extent, 20)))
        channels = dict.fromkeys(entry.get("channels", ["CT"]), POSITIVE_PERCENTILES)
        fingerprint = make_fingerprint(structures, entry["shapes"][:60], entry["spacings"][:60], channels)
        patch_voxels = []
        for profile in BUILT_IN_PROFILES:
            plan = plan_fingerprint(fingerprint, profile)
            assert_plan_is_valid(plan, fingerprint, profile)
            assert plan.recommended == ("2d" if name in ("ACDC", "MSD_Prostate") else "3d")
            patch_voxels.append(math.prod(plan.configurations["3d"].training.patch_size))
        assert patch_voxels == sorted(patch_voxels), name


@pytest.mark.parametrize("profile", BUILT_IN_PROFILES)
@pytest.mark.parametrize(
    ("shape", "spacing", "recommended"),
    [
        ((200, 512, 512), (2.5, 1, 1), "3d"),
        ((12, 256, 256), (8, 1.2, 1.2), "2d"),
        ((320, 320, 24), (0.5, 0.5, 4), "2d"),
        ((1, 2000, 3000), (1, 1, 1), "2d"),
        ((40, 40, 40), (1, 1, 1), "3d"),
    ],
)
def test_typical_geometries_yield_valid_plans(shape, spacing, recommended, profile):
    fingerprint = make_fingerprint({"organ": make_structure(25)}, [shape] * 40, [spacing] * 40)
    plan = plan_fingerprint(fingerprint, profile)
    assert_plan_is_valid(plan, fingerprint, profile)
    assert plan.recommended == recommended
    assert ("3d" in plan.configurations) == (shape[0] > 1)
    assert plan.configurations["2d"].grid.axes[0] == np.argmax(spacing)
    assert Plan.from_json(json.loads(json.dumps(plan.to_json())), "test") == plan


def test_estimate_matches_budget_and_sampled_voxels_increase_with_it():
    sampled_voxels = []
    for budget in (120, 600, 3600, 36_000):
        plan = plan_fingerprint(make_fingerprint(), "laptop", budget)
        training = plan.configurations["3d"].training
        assert 0.97 * budget < plan.estimates["3d"].seconds <= budget
        sampled_voxels.append(training.total_steps * training.mean_batch_voxels)
    assert sampled_voxels == sorted(set(sampled_voxels))


@pytest.mark.parametrize(
    ("case_count", "budget", "reduced_fraction", "weight_init_scale", "momentum"),
    [(300, 60, 0.3, 0.4, 0.8), (300, 400, 0.3, 0.4, 0.9), (10, 400, 0, 1, 0.9), (300, 36_000, 0, 1, 0.9)],
)
def test_augmentation_is_reduced_only_for_few_epochs(case_count, budget, reduced_fraction, weight_init_scale, momentum):
    configuration = plan_small_volumes(case_count, budget)
    (stage,) = configuration.training.stages
    assert stage.reduced_augmentation_fraction == reduced_fraction
    assert configuration.network.weight_init_scale == weight_init_scale
    assert stage.optimizer.momentum == momentum


@pytest.mark.parametrize(("case_count", "expected_fraction"), [(300, 0), (10, 0.3)])
def test_weights_are_averaged_only_for_many_epochs(case_count, expected_fraction):
    assert plan_small_volumes(case_count, 60).training.stages[0].weight_averaging_fraction == expected_fraction


def test_step_count_stops_at_the_overfitting_limit():
    fingerprint = make_fingerprint({"organ": make_structure(12)}, [(40, 40, 40)] * 20, [(1, 1, 1)] * 20)
    short, long = (plan_fingerprint(fingerprint, "gpu-24gb", budget) for budget in (600, 6000))
    assert long.configurations == short.configurations
    assert long.estimates["3d"].seconds < 600
    assert "would overfit" in long.rationale["3d"]["steps"]


def test_gpu_budget_increases_field_of_view_before_step_count():
    structures = {"organ": make_structure(240, thickness=20)}
    fingerprint = make_fingerprint(structures, [(200, 512, 512)] * 40, [(2.5, 1, 1)] * 40)
    configuration = plan_fingerprint(fingerprint, "gpu-80gb", 300).configurations["3d"]
    assert min(np.multiply(configuration.training.patch_size, configuration.grid.spacing)) > 160
    assert configuration.training.total_steps < 12_000


@pytest.mark.parametrize(
    ("image_width", "budget", "is_pointwise", "is_growing"),
    [(40, 3600, False, False), (160, 120, True, False), (160, 3600, True, True)],
)
def test_patch_grows_and_last_block_is_pointwise_only_for_large_images(image_width, budget, is_pointwise, is_growing):
    fingerprint = make_fingerprint({"organ": make_structure(12)}, [(image_width,) * 3] * 40, [(1, 1, 1)] * 40)
    plan = plan_fingerprint(fingerprint, "laptop", budget)
    network, training = plan.configurations["3d"].network, plan.configurations["3d"].training
    assert network.pointwise_last_block == is_pointwise
    assert (math.prod(training.patch_size) > 3 * math.prod(training.get_initial_patch_size(0))) == is_growing
    assert not plan.configurations["2d"].network.pointwise_last_block


@pytest.mark.parametrize(("ratio_range", "expected_degrees"), [((1.15, 1.25), 15), ((0.6, 1.4), 180)])
def test_free_rotation_requires_a_body_without_canonical_orientation(ratio_range, expected_degrees):
    fingerprint = make_fingerprint(spacings=[(1, 1, 1)] * 20)
    cases = {
        name: case.replace(body_std_mm=(30, 30 * ratio, 30))
        for (name, case), ratio in zip(fingerprint.cases.items(), np.linspace(*ratio_range, 20), strict=True)
    }
    training = plan_fingerprint(fingerprint.replace(cases=cases)).configurations["3d"].training
    assert training.stages[0].augmentation.rotation_degrees[0] == expected_degrees


@pytest.mark.parametrize("is_multifocal", [False, True])
def test_small_lesions_keep_the_native_spacing_and_are_sampled_per_component(is_multifocal):
    components = {"count": 9, "smallest_ml": 0.01, "median_ml": 0.05, "largest_ml": 20} if is_multifocal else None
    structures = {"lesion": make_structure(60) | {"components": components}}
    fingerprint = make_fingerprint(structures, [(72, 112, 112)] * 20, [(2, 2, 2)] * 20)
    configuration = plan_fingerprint(fingerprint, "laptop", 120).configurations["3d"]
    assert (configuration.grid.spacing == (2, 2, 2)) == is_multifocal
    assert bool(configuration.training.component_sampling_exponents) == is_multifocal
    assert bool(configuration.training.stages[0].loss.sample_dice_weight) == is_multifocal


def test_insufficient_budget_error_suggests_a_sufficient_budget():
    with pytest.raises(InputError, match="budget is too short") as error:
        plan_fingerprint(make_fingerprint(), "laptop", 3)
    suggested_budget = float(re.search(r"at least (\d+)s", str(error.value))[1])
    assert plan_fingerprint(make_fingerprint(), "laptop", suggested_budget).configurations


@pytest.mark.parametrize(("extent", "is_dilated"), [(300, True), (30, False)])
def test_bottleneck_is_dilated_only_if_foreground_exceeds_receptive_field(extent, is_dilated):
    structures = {"organ": make_structure(extent, thickness=10)}
    fingerprint = make_fingerprint(structures, [(400, 400, 400)] * 40, [(1, 1, 1)] * 40)
    assert bool(plan_fingerprint(fingerprint, "gpu-24gb").configurations["3d"].network.dilations) == is_dilated


def test_oversampling_increases_as_foreground_fraction_decreases():
    plans = [plan_fingerprint(make_fingerprint({"a": make_structure(extent)})) for extent in (200, 80, 10)]
    probabilities = [plan.configurations["3d"].training.foreground_probability for plan in plans]
    assert probabilities == sorted(set(probabilities))


def test_spacing_resolves_a_structure_thinner_than_the_median_spacing():
    structures = {
        "large": make_structure(200),
        "thin": lambda index: make_structure(2, thickness=1.5) if index >= 15 else None,
    }
    fingerprint = make_fingerprint(structures, spacings=[(5, 1, 1)] * 15 + [(1, 1, 1)] * 5)
    assert max(plan_fingerprint(fingerprint, "laptop", 300).configurations["3d"].grid.spacing) <= 1.5


def test_patch_covers_a_large_structure_unless_a_thin_one_limits_the_spacing():
    def plan_field_of_view(**structures):
        configuration = plan_fingerprint(make_fingerprint(structures), budget=100).configurations["3d"]
        return np.multiply(configuration.training.patch_size, configuration.grid.spacing), configuration.grid.spacing

    field_of_view, coarse_spacing = plan_field_of_view(tumor=make_structure(120))
    assert (field_of_view > 1.3 * 120).all()
    assert max(coarse_spacing) <= 80 / 10
    field_of_view, fine_spacing = plan_field_of_view(tumor=make_structure(120), nerve=make_structure(30, thickness=8))
    assert (field_of_view < 120).any()
    assert math.prod(fine_spacing) < math.prod(coarse_spacing)


def test_short_2d_runs_use_coarser_spacing_and_no_context_slices():
    structures = {"wall": make_structure(100, thickness=21)}
    fingerprint = make_fingerprint(structures, [(10, 256, 256)] * 20, [(10, 1, 1)] * 20)
    short, long = (plan_fingerprint(fingerprint, "laptop", budget).configurations["2d"] for budget in (120, 36_000))
    assert short.training.patch_size[1] * short.grid.spacing[1] >= 2 * 100
    assert short.grid.spacing[1] <= 21 / 7
    assert short.network.context_slice_count == 0
    assert long.grid.spacing == (10, 1, 1)
    assert long.network.context_slice_count == 1


def test_2d_patch_size_is_limited_in_favor_of_batch_size():
    def plan_training(extent, profile="laptop", case_count=20):
        structures = {"organ": make_structure(extent, thickness=7)}
        fingerprint = make_fingerprint(structures, [(10, 320, 320)] * case_count, [(10, 1, 1)] * case_count)
        return plan_fingerprint(fingerprint, profile, 7200).configurations["2d"].training

    small, medium, large = map(plan_training, (20, 96, 300))
    assert small.patch_size == (1, 160, 160)
    assert medium.patch_size == (1, 192, 192)
    assert large.patch_size[1] > 192
    assert small.batch_size > medium.batch_size > large.batch_size
    assert large.batch_size == 8
    assert plan_training(96, "gpu-80gb", 500).patch_size == (1, 320, 320)


def test_small_2d_windows_overlap_by_half():
    configuration = plan_fingerprint(make_fingerprint(shapes=[(1, 96, 128)] * 20)).configurations["2d"]
    assert configuration.training.patch_size == (1, 96, 128)
    assert configuration.inference.window_overlap == (0, 48, 64)


@pytest.mark.parametrize(("slice_spacing", "expected_slice_overlap"), [(1.0, 32), (2.0, 21)])
def test_coarser_axis_has_less_window_overlap_down_to_a_third_of_the_patch(slice_spacing, expected_slice_overlap):
    structures = {"vessel": make_structure(size=100.0, thickness=3.0)}
    fingerprint = make_fingerprint(structures, shapes=[(200, 256, 256)] * 20, spacings=[(slice_spacing, 1, 1)] * 20)
    configuration = plan_fingerprint(fingerprint, budget=300).configurations["3d"]
    assert configuration.grid.spacing == (slice_spacing, 1, 1)
    assert configuration.inference.window_overlap == (expected_slice_overlap, 32, 32)


def test_structure_absent_from_all_cases_is_rejected():
    with pytest.raises(InputError, match="No case has the structure absent"):
        plan_fingerprint(make_fingerprint({"organ": make_structure(), "absent": None}))


def test_mixed_slice_axes_set_slice_axis_first():
    fingerprint = make_fingerprint(None, [(12, 200, 200), (200, 12, 200)] * 10, [(8, 1, 1), (1, 8, 1)] * 10)
    grid = plan_fingerprint(fingerprint).configurations["2d"].grid
    assert grid.slice_axis_first
    assert grid.spacing == (8, 1, 1)


@pytest.mark.parametrize(
    ("name", "percentiles", "modality"),
    [
        *[
            (name, np.add(CT_PERCENTILES, 1000).tolist(), "ct")
            for name in ("ct", "CT", "planning CT", "CECT", "planningCT", "CBCT", "simCT", "kVCT")
        ],
        *[(name, POSITIVE_PERCENTILES, "pet") for name in ("PET", "SUV", "pet_fdg", "PT")],
        *[
            (name, POSITIVE_PERCENTILES, "other")
            for name in ("T1ce", "FLAIR", "either_CT_or_MR", "structural", "OCT", "SPECT")
        ],
        ("PET", np.multiply(POSITIVE_PERCENTILES, 3000).tolist(), "other"),
        ("image", CT_PERCENTILES, "ct"),
    ],
)
def test_channel_name_and_intensities_determine_normalization(name, percentiles, modality):
    plan = plan_fingerprint(make_fingerprint(channels={name: percentiles}))
    (channel,) = plan.channels
    assert channel.modality == modality
    assert (channel.normalization.scale is None) == (modality == "other")
    assert {"ct": "CT", "pet": "SUV", "other": "z-score"}[modality] in plan.rationale["data"][f"channel {name}"]


@pytest.mark.parametrize(
    ("structures", "expected_axes", "has_pairs"),
    [
        ({"Kidney_L": LEFT, "Kidney_R": RIGHT}, (0, 2), True),
        ({"left kidney": LEFT, "RightKidney": RIGHT, "aorta": make_structure(offset=(50, 0, 1))}, (2,), True),
        ({"Kidney_L": LEFT, "Kidney_R": RIGHT, "liver": make_structure(150, (0, 0, -70))}, (0,), True),
        ({"first": LEFT, "second": RIGHT}, (0,), False),
        ({"left atrium": make_structure()}, (0, 1), False),
        (
            {
                "left ventricle": make_structure(offset=(0, 10, 50)),
                "right ventricle": make_structure(offset=(0, -10, 10)),
            },
            (0,),
            False,
        ),
        ({"tumor": lambda seed: make_structure(offset=np.random.default_rng(seed).normal(0, 60, 3))}, (0, 1, 2), False),
        (
            {
                "a": lambda index: make_structure(offset=(0, 0, 10 * index - 100)),
                "b": lambda index: make_structure(offset=(0, 0, 10 * index - 80)),
            },
            (0, 1),
            False,
        ),
    ],
)
def test_only_symmetric_axes_are_mirrored(structures, expected_axes, has_pairs):
    plan = plan_fingerprint(make_fingerprint(structures))
    assert plan.configurations["3d"].training.stages[0].augmentation.mirror_axes == expected_axes
    assert any(structure.contralateral for structure in plan.structures) == has_pairs


@pytest.mark.parametrize(
    ("structures", "expected_probability"),
    [({"Kidney_L": LEFT, "Kidney_R": RIGHT}, 0.25), ({"left parotid": LEFT}, 0.25), ({"liver": RIGHT}, 0)],
)
def test_truncation_is_enabled_only_with_laterality(structures, expected_probability):
    for configuration in plan_fingerprint(make_fingerprint(structures)).configurations.values():
        assert configuration.training.stages[0].augmentation.truncation_probability == expected_probability


def test_overlapping_structures_are_separated_and_contralateral_pairs_are_not():
    structures = {"PTV": make_structure(80), "Lung_L": LEFT, "Lung_R": RIGHT, "Cord": make_structure()}
    plan = plan_fingerprint(make_fingerprint(structures, overlaps=[("PTV", "Lung_R", 9.0), ("PTV", "Cord", 0.01)]))
    assert [structure.group for structure in plan.structures] == [0, 1, 1, 0]


def plan_scaled_pet(get_factor):
    channels = {"PET": lambda index: np.multiply(POSITIVE_PERCENTILES, get_factor(index)).tolist()}
    return plan_fingerprint(make_fingerprint(channels=channels))


def test_pet_gain_follows_uptake_variation():
    plan = plan_scaled_pet(lambda index: 1 if index % 2 else 4)
    assert plan.configurations["3d"].training.stages[0].augmentation.channel_gains == {"PET": 2}


def test_pet_case_in_other_units_is_rejected():
    with pytest.raises(CaseError, match=r"case0007: .* Convert it to SUV") as error:
        plan_scaled_pet(lambda index: 3000 if index == 7 else 1)
    assert error.value.case == "case0007"


def test_coarsening_limits_anisotropy_for_tubular_structures():
    fingerprint = make_fingerprint({"tube": make_structure((300, 20, 20))}, [(200, 512, 512)] * 20, [(1, 1, 1)] * 20)
    spacing = plan_fingerprint(fingerprint, "laptop", 300).configurations["3d"].grid.spacing
    assert min(spacing) > 1.25
    assert max(spacing) < 1.51 * min(spacing)


def test_ddp_batch_size_is_divisible_by_world_size_and_increases_throughput():
    channels = {"CT": CT_PERCENTILES} | dict.fromkeys(["PET", "T1", "T2"], POSITIVE_PERCENTILES)
    fingerprint = make_fingerprint(shapes=[(100, 256, 256)] * 100, channels=channels)
    single, distributed = (
        plan_fingerprint(fingerprint, "gpu-24gb", 1800, world_size=world_size).configurations["3d"].training
        for world_size in (1, 3)
    )
    single_voxels, distributed_voxels = (
        training.total_steps * training.batch_size * math.prod(training.patch_size)
        for training in (single, distributed)
    )
    assert distributed.batch_size % 3 == 0
    assert distributed_voxels > 2 * single_voxels


def test_rationale_states_parameter_and_value():
    plan = plan_fingerprint(make_fingerprint(), "laptop", 600)
    training = plan.configurations["3d"].training
    voxel_count = training.batch_size * math.prod(training.patch_size)
    assert plan.rationale["3d"]["batch size"] == f"{training.batch_size} ({voxel_count:,} voxels per step)"
    assert plan.rationale["3d"]["patch size"].startswith(" x ".join(map(str, training.patch_size)))


def test_remove_channel_rationale_keeps_other_entries():
    plan = plan_fingerprint(make_fingerprint(channels={"CT": CT_PERCENTILES, "PET": POSITIVE_PERCENTILES}))
    rationale = plan.rationale["data"] | {"registration of PET": "rigid"}
    removed_keys = rationale.keys() - remove_channel_rationale(rationale, ["PET"]).keys()
    assert removed_keys == {"channel PET", "uptake in PET", "registration of PET"}
