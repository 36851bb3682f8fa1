import itertools
import time

import numpy as np
import pytest
import torch

import autoseg
from autoseg.api.pipeline import Pipeline
from autoseg.core.errors import InputError
from autoseg.planning.cost_model import compute_step_cost, estimate_step_seconds
from autoseg.schemas.task import BUILT_IN_PROFILES
from autoseg.training import profiling
from autoseg.training.profiling import find_profile
from tests.support import make_model_config


@pytest.mark.parametrize("is_busy", [False, True])
def test_fit_recovers_cost_coefficients_despite_external_load(monkeypatch, is_busy):
    thread_count = torch.get_num_threads()
    parallel_speedup = 1 / (0.15 + 0.85 / thread_count)

    def simulate_step_seconds(configs, case, device, clock, min_seconds):
        costs = map(compute_step_cost, configs)
        seconds = np.array([0.01 + 2 * teraflops + 1.5 * gigavalues for teraflops, gigavalues in costs])
        seconds += [0.001 * config.training.batch_size for config in configs]
        if clock is time.thread_time:
            return seconds * parallel_speedup
        return seconds * 5 if is_busy else seconds

    external_seconds = itertools.count(0, 1e6 if is_busy else 0)
    monkeypatch.setattr(profiling, "_measure_step_seconds", simulate_step_seconds)
    monkeypatch.setattr(profiling, "_measure_sample_seconds", lambda config, case: 0.001)
    monkeypatch.setattr(profiling, "_get_external_cpu_seconds", lambda: next(external_seconds))
    profile = profiling.measure_profile(torch.device("cpu"))
    coefficients = profile.seconds_per_step, profile.seconds_per_teraflop, profile.seconds_per_gigavalue
    assert coefficients == pytest.approx((0.01, 2, 1.5), rel=0.01)
    assert torch.get_num_threads() == thread_count
    config = profiling.build_probe_config(2, profiling.CAPACITY_TIERS[7])
    (expected_seconds,) = simulate_step_seconds([config], None, None, time.thread_time, 0) / parallel_speedup
    assert estimate_step_seconds(config, profile) == pytest.approx(expected_seconds, rel=0.01)


def test_profile_is_measured_once_and_found_by_name_or_path(monkeypatch, tmp_path):
    measurements = [BUILT_IN_PROFILES["laptop"].replace(name="measured")]
    monkeypatch.setattr(profiling, "measure_profile", lambda device: measurements.pop())
    for _ in range(2):
        assert find_profile(None, "cpu", tmp_path).name == "measured"
    (path,) = (tmp_path / "profiles").iterdir()
    assert find_profile(str(path), None, tmp_path / "other").name == "measured"
    assert find_profile(path.stem, None, tmp_path).name == "measured"
    with pytest.raises(InputError, match="gpu-24gb"):
        find_profile("gpu-25gb", None, tmp_path)


def test_steps_follow_the_measured_step_time_which_is_measured_once(phantom_dataset, monkeypatch, tmp_path):
    monkeypatch.setattr(profiling, "measure_profile", lambda device: BUILT_IN_PROFILES["laptop"])

    def plan_with_step_seconds(seconds, name, directory_name, **options):
        monkeypatch.setattr(profiling, "_measure_planned_step_seconds", lambda config, device: seconds)
        plan = autoseg.plan(
            phantom_dataset, budget="1min", name=name, workdir=tmp_path / directory_name, **options
        ).plan
        return plan.configurations["3d"].training.total_steps

    slow_steps = plan_with_step_seconds(0.4, "first", "slow")
    assert 50 <= 0.4 * slow_steps <= 60
    assert 50 <= 0.1 * plan_with_step_seconds(0.1, "first", "fast") <= 60
    assert plan_with_step_seconds(0.1, "second", "slow") == slow_steps
    assert len({plan_with_step_seconds(seconds, None, str(seconds), profile="laptop") for seconds in (0.1, 0.4)}) == 1


def test_run_restores_a_plan_with_its_measured_step_time(phantom_dataset, monkeypatch, tmp_path):
    monkeypatch.setattr(profiling, "measure_profile", lambda device: BUILT_IN_PROFILES["laptop"])
    monkeypatch.setattr(profiling, "_measure_planned_step_seconds", lambda config, device: 0.05)
    expected = autoseg.plan(phantom_dataset, budget="1min", workdir=tmp_path)
    (expected.folder / "plan.json").unlink()
    pipeline = Pipeline(
        dataset_path=phantom_dataset,
        task_path=expected.folder,
        planning_options={},
        train_all_configurations=False,
        overwrite=False,
    )
    assert pipeline.run_planning(None).plan == expected.plan


def test_step_that_exceeds_the_local_memory_is_not_timed(monkeypatch, tmp_path):
    monkeypatch.setattr(profiling, "measure_profile", lambda device: BUILT_IN_PROFILES["laptop"])
    monkeypatch.setattr(profiling, "_measure_planned_step_seconds", lambda config, device: 0.05)
    small, large = (profiling.build_probe_config(3, profiling.CAPACITY_TIERS[index]) for index in (0, -1))
    assert profiling.find_step_seconds(small, "cpu", tmp_path) == 0.05
    assert profiling.find_step_seconds(large, "cpu", tmp_path) is None


def test_planned_step_time_is_measured_with_overlapping_structures(monkeypatch):
    monkeypatch.setattr(profiling, "_CALIBRATION_SECONDS", 0)
    config = make_model_config(2, structures=[{"name": "a", "value": 1}, {"name": "b", "value": 2, "group": 1}])
    assert profiling._measure_planned_step_seconds(config, torch.device("cpu")) > 0
