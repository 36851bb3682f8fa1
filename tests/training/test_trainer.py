import random
from threading import Event

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from autoseg.core.errors import AutosegError, StoppedError
from autoseg.networks.unet import UNet
from autoseg.schemas.task import CURVE_FILE, TrainingProgress
from autoseg.training import monitoring, trainer
from autoseg.training.augmentation.spatial import SpatialAugmenter
from autoseg.training.data.loader import PatchLoader
from autoseg.training.data.sampler import PatchSampler
from autoseg.training.distributed import DistributedContext
from autoseg.training.engine import TrainingEngine
from autoseg.training.trainer import TrainingSpec, train_network
from autoseg.workspace.paths import FoldDirectory
from tests.support import make_model_config
from tests.training.cases import write_case

CPU = torch.device("cpu")
SINGLE_PROCESS = DistributedContext(CPU)
CONFIG = make_model_config(
    augmentation={"mirror_axes": [1], "affine_probability": 0.5, "max_zoom": 1.2, "intensity_strength": 1}
)


def make_random_labels(seed):
    return np.random.default_rng(seed).integers(2, size=(14, 14, 14))


@pytest.fixture(autouse=True)
def checkpoint_at_every_curve_point(monkeypatch):
    monkeypatch.setattr(trainer, "CHECKPOINT_INTERVAL_SECONDS", -1)


@pytest.fixture(scope="module")
def cases(tmp_path_factory):
    directory = tmp_path_factory.mktemp("cases")
    return [write_case(directory, make_random_labels(seed)) for seed in range(3)]


@pytest.fixture(scope="module")
def uninterrupted_weights(cases, tmp_path_factory):
    return train_weights(cases, tmp_path_factory.mktemp("uninterrupted"))


def flatten_state(state):
    return torch.cat([tensor.flatten().float() for tensor in state.values()])


def train_weights(cases, directory, config=CONFIG, **options):
    spec = TrainingSpec(config, cases, FoldDirectory(directory), 0, SINGLE_PROCESS, **options)
    return flatten_state(train_network(spec).state_dict())


def train_until_interrupt(cases, directory, interrupt_step, config=CONFIG, **options):
    def raise_interrupt(progress):
        if progress.step == interrupt_step:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        train_weights(cases, directory, config, on_checkpoint=raise_interrupt, **options)


def load_batches(cases, config, step_count, resident=False):
    return PatchLoader(cases, config, CPU, resident)(
        map(PatchSampler(cases, config, 0).sample_batch, range(step_count))
    )


def compute_step_losses(cases, config, step_count, dtype=torch.float32):
    config = config.replace_steps(step_count)
    engine = TrainingEngine(config, 0, SINGLE_PROCESS, dtype)
    return [engine.step(step, batch).loss.item() for step, batch in enumerate(load_batches(cases, config, step_count))]


def test_resumed_run_gives_identical_weights(cases, uninterrupted_weights, tmp_path):
    train_until_interrupt(cases, tmp_path, 10)
    checkpoint_steps = []
    resumed = train_weights(cases, tmp_path, on_checkpoint=lambda progress: checkpoint_steps.append(progress.step))
    assert checkpoint_steps == [15, 20]
    assert torch.equal(resumed, uninterrupted_weights)


def test_frozen_batch_norm_fixes_statistics_but_trains_weights(cases):
    config = make_model_config(frozen_batch_norm_fraction=0.5)
    engine = TrainingEngine(config, 0, SINGLE_PROCESS, torch.float32)
    batch_norm, running_means, weights = engine.network.encoder[0][0].norm, set(), set()
    for step, batch in enumerate(load_batches(cases, config, 20)):
        engine.step(step, batch)
        running_means.add(batch_norm.running_mean[0].item())
        weights.add(batch_norm.weight[0].item())
    assert len(running_means) == 10
    assert len(weights) == 20


@pytest.mark.parametrize("resident", [False, True])
def test_patch_grows_when_batch_norm_is_frozen(cases, resident):
    config = make_model_config(frozen_batch_norm_fraction=0.25, initial_patch_size=[6, 8, 16])
    engine, inputs = TrainingEngine(config, 0, SINGLE_PROCESS, torch.float32), []
    engine.network.register_forward_pre_hook(lambda network, arguments: inputs.extend(arguments))
    for step, batch in enumerate(load_batches(cases, config, 20, resident)):
        engine.step(step, batch)
    assert [images.shape[2:] for images in inputs] == [(6, 8, 12)] * 15 + [(12, 12, 12)] * 5
    assert config.training.mean_batch_voxels == np.mean([images.numel() for images in inputs])
    assert monitoring.list_step_voxels(config.training) == [images[0].numel() for images in inputs]
    for step, patch_size in ((14, [6, 8, 12]), (15, [12, 12, 12])):
        constant_config = make_model_config(patch_size=patch_size)
        *_, batch = load_batches(cases, constant_config, step + 1)
        expected, _ = SpatialAugmenter(constant_config, CPU)(batch)
        assert torch.equal(inputs[step], expected)


def test_lack_of_memory_for_the_final_patch_fails_before_the_first_checkpoint(cases, tmp_path, monkeypatch):
    forward = UNet.forward

    def forward_with_memory_limit(network, images):
        if images.shape[-1] > 8:
            raise torch.OutOfMemoryError
        return forward(network, images)

    monkeypatch.setattr(UNet, "forward", forward_with_memory_limit)
    config, checkpoints = make_model_config(frozen_batch_norm_fraction=0.25, initial_patch_size=[8, 8, 8]), []
    with pytest.raises(AutosegError, match="ran out of memory"):
        train_weights(cases, tmp_path, config, on_checkpoint=checkpoints.append)
    assert not checkpoints


@pytest.mark.parametrize("initial_patch_size", [None, [8, 8, 8]])
def test_frozen_batch_norm_resumes_with_identical_weights(cases, tmp_path, initial_patch_size):
    config = make_model_config(frozen_batch_norm_fraction=0.5, initial_patch_size=initial_patch_size)
    expected = train_weights(cases, tmp_path / "uninterrupted", config)
    for step in (5, 10, 15):
        train_until_interrupt(cases, tmp_path / str(step), step, config)
        assert torch.equal(train_weights(cases, tmp_path / str(step), config), expected), step


def test_weight_averaging_gives_mean_of_last_steps_and_resumes(cases, tmp_path, monkeypatch):
    config = make_model_config(weight_averaging_fraction=0.4, frozen_batch_norm_fraction=0.2)
    states, update_weight_average = [], TrainingEngine._update_weight_average

    def record_state(engine, step):
        states.append({name: tensor.clone() for name, tensor in engine.network.state_dict().items()})
        update_weight_average(engine, step)

    monkeypatch.setattr(TrainingEngine, "_update_weight_average", record_state)
    spec = TrainingSpec(config, cases, FoldDirectory(tmp_path / "uninterrupted"), 0, SINGLE_PROCESS)
    final_state = train_network(spec).state_dict()
    assert len(states) == 8
    assert not torch.allclose(final_state["head.weight"], states[-1]["head.weight"], atol=1e-3)
    for name, tensor in final_state.items():
        if tensor.is_floating_point():
            torch.testing.assert_close(tensor, torch.stack([state[name] for state in states]).mean(0))
    for step in (5, 15):
        train_until_interrupt(cases, tmp_path / str(step), step, config)
        assert torch.equal(train_weights(cases, tmp_path / str(step), config), flatten_state(final_state)), step


def test_corrupt_checkpoint_falls_back_to_previous_with_warning(cases, uninterrupted_weights, tmp_path, caplog):
    train_until_interrupt(cases, tmp_path, 15)
    newest_path, _ = FoldDirectory(tmp_path).checkpoint_paths
    content = bytearray(newest_path.read_bytes())
    content[-50] ^= 4
    newest_path.write_bytes(content)
    checkpoint_steps = []
    resumed = train_weights(cases, tmp_path, on_checkpoint=lambda progress: checkpoint_steps.append(progress.step))
    assert f"{newest_path} is damaged" in caplog.text
    assert checkpoint_steps == [15, 20]
    assert torch.equal(resumed, uninterrupted_weights)


def test_unreadable_checkpoint_raises_instead_of_restarting(cases, tmp_path):
    unreadable_path = tmp_path / "checkpoint-000000005.safetensors"
    unreadable_path.mkdir()  # opening it raises OSError, even for root
    with pytest.raises(OSError, match="checkpoint-000000005"):
        train_weights(cases, tmp_path)
    assert list(tmp_path.iterdir()) == [unreadable_path]


@pytest.mark.parametrize("overflowing_dtypes", [[torch.bfloat16], [torch.bfloat16, torch.float32]])
def test_non_finite_loss_falls_back_to_float32_or_raises(cases, tmp_path, monkeypatch, overflowing_dtypes):
    run_step = TrainingEngine.step

    def inject_overflow(engine, step, batch, learning_rate_scale):
        if step == 12 and engine.dtype in overflowing_dtypes:
            batch.voxels.images[:] = np.inf
        return run_step(engine, step, batch, learning_rate_scale)

    monkeypatch.setattr(trainer, "select_autocast_dtype", lambda device: torch.bfloat16)
    monkeypatch.setattr(TrainingEngine, "step", inject_overflow)
    if torch.float32 in overflowing_dtypes:
        with pytest.raises(AutosegError, match="not finite"):
            train_weights(cases, tmp_path)
    else:
        assert train_weights(cases, tmp_path).isfinite().all()


def test_scaled_float16_losses_match_float32(cases):
    float16, float32 = (compute_step_losses(cases, CONFIG, 40, dtype) for dtype in (torch.float16, torch.float32))
    assert float16[-1] < float16[0] - 0.2
    assert float16 == pytest.approx(float32, abs=0.03)


def test_checkpoint_restores_loss_scale(cases):
    original, resumed = (TrainingEngine(CONFIG, 0, SINGLE_PROCESS, torch.float16) for _ in range(2))
    original.scaler.set_growth_interval(2)
    resumed.scaler.set_growth_interval(2)
    for step, batch in enumerate(load_batches(cases, CONFIG, 5)):
        original.step(step, batch)
    assert original.scaler.get_scale() != resumed.scaler.get_scale()
    resumed.load_state_dict(original.state_dict())
    assert resumed.scaler.state_dict() == original.scaler.state_dict()


def test_checkpoint_tensor_names_are_stable(cases):
    engine = TrainingEngine(CONFIG, 0, SINGLE_PROCESS, torch.float32)
    engine.step(0, *load_batches(cases, CONFIG, 1))
    expected = {"network/encoder.0.0.norm.weight", "optimiser0/0/momentum", "optimiser1/0/exp_avg"}
    assert expected <= engine.state_dict().keys()


def test_structure_with_zero_dice_logs_early_warning(make_case, tmp_path, caplog, monkeypatch):
    monkeypatch.setattr(trainer, "CHECKPOINT_INTERVAL_SECONDS", 1e9)
    structures = [{"name": "learned", "value": 1}, {"name": "absent", "value": 2}]
    config = make_model_config(structures=structures, steps=130)
    train_weights([make_case(make_random_labels(0), structure_count=2)], tmp_path / "fold", config)
    assert "absent is still at Dice 0 after 125 steps" in caplog.text
    assert "learned is" not in caplog.text


def test_training_preserves_global_rng_state(cases, tmp_path):
    def get_rng_states():
        return random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist()

    initial_states = get_rng_states()
    train_weights(cases, tmp_path)
    assert get_rng_states() == initial_states


def test_engine_passes_skip_dice_if_absent_to_loss(make_case):
    cases = [make_case(np.zeros((14, 14, 14), int))]
    configs = [
        make_model_config(loss={"cross_entropy_weight": 0, "skip_dice_if_absent": names}) for names in ([], ["a"])
    ]
    default_loss, skipped_loss = (compute_step_losses(cases, config, 1)[0] for config in configs)
    assert default_loss > 0.9
    assert skipped_loss == 0


def test_checkpoint_of_newer_version_raises_and_is_kept(cases, tmp_path, monkeypatch):
    to_json = TrainingProgress.to_json
    with monkeypatch.context() as newer_release:
        newer_release.setattr(TrainingProgress, "to_json", lambda progress: to_json(progress) | {"version": 99})
        train_until_interrupt(cases, tmp_path, 5)
    with pytest.raises(AutosegError, match="autoseg-checkpoint version 99"):
        train_weights(cases, tmp_path)
    assert len(FoldDirectory(tmp_path).checkpoint_paths) == 1


def test_stop_event_saves_resumable_checkpoint(cases, uninterrupted_weights, tmp_path, monkeypatch):
    monkeypatch.setattr(trainer, "CHECKPOINT_INTERVAL_SECONDS", 1e9)
    stop_event = Event()
    stop_event.set()
    with pytest.raises(StoppedError, match="step 1"):
        train_weights(cases, tmp_path, stop_event=stop_event)
    assert len(FoldDirectory(tmp_path).checkpoint_paths) == 1
    assert torch.equal(train_weights(cases, tmp_path), uninterrupted_weights)


def test_zero_steps_return_initial_weights(cases, tmp_path):
    initial_weights = UNet.from_config(CONFIG, seed=5).state_dict()
    actual = train_weights(cases, tmp_path, CONFIG.replace_steps(0), initial_weights=initial_weights)
    assert torch.equal(actual, flatten_state(initial_weights))


CONSTANT_ADAM = {"muon_learning_rate": None, "adam_learning_rate": 0.01, "warmup_steps": 0, "linear_decay": False}
TWO_STAGE_CONFIG = make_model_config(
    steps=100,
    optimizer=CONSTANT_ADAM,
    validation={
        "interval_steps": 5,
        "learning_rate_decay_factor": 0.2,
        "decay_validation_count": 2,
        "early_stopping_validation_count": 3,
    },
    later_stages=[
        {"steps": 10, "optimizer": CONSTANT_ADAM, "loss": {"tversky_weight": 1}, "validation": {"interval_steps": 5}}
    ],
)
VALIDATION_DICE = [0.3, 0.5, 0.4, 0.4, 0.45, 0.7, 0.6]


def mock_validation(monkeypatch):
    """Return VALIDATION_DICE in order, and record the weights and the learning rate at each validation."""
    weights, learning_rates, dice_values = [], [], iter(VALIDATION_DICE)

    def get_next_dice(engine, cases):
        weights.append(flatten_state(engine.network.state_dict()))
        learning_rates.append(engine.optimizers[0].param_groups[0]["lr"])
        return next(dice_values)

    monkeypatch.setattr(trainer, "compute_validation_dice", get_next_dice)
    return weights, learning_rates


def test_stage_decays_on_plateau_stops_early_and_restores_best_weights(cases, tmp_path, monkeypatch):
    validated_weights, learning_rates = mock_validation(monkeypatch)
    stage_initial_weights, begin_stage = [], TrainingEngine.begin_stage

    def record_initial_weights(engine, stage_index):
        stage_initial_weights.append(flatten_state(engine.network.state_dict()))
        begin_stage(engine, stage_index)

    monkeypatch.setattr(TrainingEngine, "begin_stage", record_initial_weights)
    final_weights = train_weights(cases, tmp_path, TWO_STAGE_CONFIG, validation_cases=cases)
    assert learning_rates == pytest.approx([0.01, 0.01, 0.01, 0.01, 0.002, 0.01, 0.01])
    assert torch.equal(stage_initial_weights[-1], validated_weights[1])
    assert torch.equal(final_weights, validated_weights[5])
    assert TrainingProgress.load(tmp_path / CURVE_FILE).step == 35


def test_stages_resume_at_any_checkpoint_with_identical_weights(cases, tmp_path, monkeypatch):
    mock_validation(monkeypatch)
    expected = train_weights(cases, tmp_path / "uninterrupted", TWO_STAGE_CONFIG, validation_cases=cases)
    mock_validation(monkeypatch)
    for step in (20, 25, 30, 35):
        train_until_interrupt(cases, tmp_path / "resumed", step, TWO_STAGE_CONFIG, validation_cases=cases)
    assert torch.equal(train_weights(cases, tmp_path / "resumed", TWO_STAGE_CONFIG, validation_cases=cases), expected)


@pytest.mark.parametrize(("is_inverted", "min_dice", "max_dice"), [(False, 0.95, 1), (True, 0, 0.05)])
def test_validation_dice_is_computed_on_validation_cases(
    cases, make_case, tmp_path, monkeypatch, is_inverted, min_dice, max_dice
):
    monkeypatch.setattr(trainer, "CHECKPOINT_INTERVAL_SECONDS", 1e9)
    labels = make_random_labels(9)
    validation_case = make_case(labels, (1 - labels if is_inverted else labels)[None].astype(np.float32))
    config = make_model_config(steps=100, validation={"interval_steps": 100})
    train_weights(cases, tmp_path / "fold", config, validation_cases=[validation_case])
    assert min_dice <= TrainingProgress.load(tmp_path / "fold" / CURVE_FILE).curve[-1].validation_dice <= max_dice


@pytest.mark.parametrize("is_inverted", [False, True])
def test_validation_curve_scores_held_out_patches_and_leaves_the_weights_unchanged(
    cases, make_case, uninterrupted_weights, tmp_path, monkeypatch, is_inverted
):
    monkeypatch.setattr(monitoring, "_STEPS_PER_VALIDATION_BATCH", 10)
    labels = make_random_labels(9)
    validation_case = make_case(labels, (1 - labels if is_inverted else labels)[None].astype(np.float32))
    weights = train_weights(cases, tmp_path / "fold", validation_cases=[validation_case])
    curve = TrainingProgress.load(tmp_path / "fold" / CURVE_FILE).curve
    assert torch.equal(weights, uninterrupted_weights)
    assert (curve[-1].validation_dice < curve[0].validation_dice) == is_inverted


class OperatorRecorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.operators = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        self.operators.append(operator)
        return operator(*args, **(kwargs or {}))


def test_accelerator_augmentation_matches_cpu_with_the_same_operators_for_every_batch(cases):
    """A CUDA graph replays one sequence of operators, and cannot read values on the host."""
    sequences = []
    for batch_size in (2, 16):
        config = CONFIG.replace(training=CONFIG.training.replace(batch_size=batch_size))
        cpu_augmenter, augmenter = (SpatialAugmenter(config, CPU) for _ in range(2))
        augmenter.intensity_augmenter.skips_unchanged_rows = False
        for batch in load_batches(cases, config, 8, resident=True):
            with OperatorRecorder() as recorder:
                actual = augmenter(batch)
            torch.testing.assert_close(actual, cpu_augmenter(batch))
            sequences.append(recorder.operators)
    assert all(sequence == sequences[0] for sequence in sequences)
    assert not {torch.ops.aten.nonzero.default, torch.ops.aten._local_scalar_dense.default} & set(sequences[0])


def test_resident_cases_give_the_same_losses(cases):
    engine = TrainingEngine(CONFIG.replace_steps(4), 0, SINGLE_PROCESS, torch.float32)
    batches = load_batches(cases, CONFIG.replace_steps(4), 4, resident=True)
    losses = [engine.step(step, batch).loss.item() for step, batch in enumerate(batches)]
    assert losses == compute_step_losses(cases, CONFIG, 4)
