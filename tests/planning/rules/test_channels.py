import numpy as np
import pytest

from autoseg.core.errors import InputError
from autoseg.planning.rules.channels import apply_registration_option, plan_channel
from autoseg.preprocessing.normalization import normalize_intensities
from autoseg.schemas.plan import Plan
from tests.planning.fingerprints import CT_PERCENTILES, make_fingerprint
from tests.support import make_model_config

CHANNEL_NAMES = ("CT", "PET", "T1", "T2")


def plan_registration_groups(option, preset=None, selected_names=CHANNEL_NAMES):
    config = make_model_config(channels=[{"name": name} for name in selected_names])
    plan = Plan(
        channels=config.channels,
        structures=config.structures,
        configurations={"3d": config.to_configuration()},
        recommended="3d",
        estimates={},
        rationale={},
        folds=(),
        source_channels=CHANNEL_NAMES,
    )
    groups = {}
    for channel in apply_registration_option(plan, option, preset).channels:
        if channel.registration:
            groups.setdefault(channel.registration, []).append(channel.name)
    return [f"{'+'.join(names)} {registration.transform_type}" for registration, names in groups.items()]


@pytest.mark.parametrize(
    ("option", "expected_groups"),
    [
        ("mr", ["T1+T2 deformable"]),
        ("T1+T2", ["T1+T2 deformable"]),
        ("T1, T2", ["T1 deformable", "T2 deformable"]),
        ("MR,PET:rigid", ["PET rigid", "T1+T2 deformable"]),
    ],
)
def test_channels_are_registered_jointly_only_within_one_entry(option, expected_groups):
    assert plan_registration_groups(option) == expected_groups


def test_unselected_channels_are_not_registered():
    assert plan_registration_groups("MR", selected_names=("CT", "PET")) == []


def test_only_ren2021_registers_by_default_and_never_to_an_mr_reference():
    assert plan_registration_groups(None, "ren2021") == ["T1+T2 deformable"]
    assert plan_registration_groups(None) == []
    assert plan_registration_groups(None, "vesal2019") == []
    assert plan_registration_groups("none", "ren2021") == []
    assert plan_registration_groups(None, "ren2021", selected_names=("T1", "T2")) == []


@pytest.mark.parametrize(
    ("option", "message"),
    [
        ("US", "no channel 'US'"),
        ("", "no channel"),
        ("MR:affine", "unknown transform type 'affine'"),
        ("CT", "reference"),
        ("MR,T1", "twice"),
    ],
)
def test_invalid_registration_option_is_rejected(option, message):
    with pytest.raises(InputError, match=message):
        plan_registration_groups(option)


def test_selected_reference_channel_cannot_be_registered():
    with pytest.raises(InputError, match="T1 would be the reference"):
        plan_registration_groups("MR", selected_names=("T1", "T2"))


def normalize_channel(name, percentiles, values):
    fingerprint = make_fingerprint(channels={name: np.asarray(percentiles, float).tolist()})
    config, _ = plan_channel(fingerprint.channels[0], fingerprint)
    return normalize_intensities(np.float32(values), config.normalization)


@pytest.mark.parametrize(
    ("name", "expected"),
    [("noNorm", [51, 102, 255]), ("rescale_to_0_1", [0, 0.25, 1]), ("rgb_to_0_1_2", [0.2, 0.4, 1])],
)
def test_nnunet_normalization_names_are_applied(name, expected):
    assert np.allclose(normalize_channel(name, CT_PERCENTILES, [51, 102, 255]), expected)


@pytest.mark.parametrize("maximum", [1, 12, 60_000])
def test_pet_named_ct_keeps_its_scale(maximum):
    percentiles, values = np.linspace(0, maximum, 101), np.array([0.1, 0.2, 0.4]) * maximum
    low_uptake, high_uptake = (normalize_channel("CT", percentiles, gain * values) for gain in (1, 2))
    assert (high_uptake > low_uptake + 0.1).all()


def test_pet_named_ct_is_clipped_to_the_foreground_range():
    values = np.linspace(2, 12, 100_001)
    expected = (np.percentile(values, [0.5, 50, 99.5]) - values.mean()) / values.std()
    assert np.allclose(normalize_channel("CT", np.linspace(2, 12, 101), [0, 7, 40]), expected, atol=0.02)
