import math

import pytest
import torch
from torch.nn import functional

from autoseg.schemas.training import LossConfig
from autoseg.training.losses import SegmentationLoss
from tests.support import make_model_config

CROSS_ENTROPY, DICE = LossConfig(dice_weight=0), LossConfig(cross_entropy_weight=0)


def compute_loss(logits, targets, annotated, group_sizes, config):
    groups = [group for group, size in enumerate(group_sizes) for _ in range(size - 1)]
    structures = [{"name": str(value), "value": value, "group": group} for value, group in enumerate(groups, 1)]
    criterion = SegmentationLoss(config, make_model_config(structures=structures), torch.device("cpu"))
    return criterion(logits, targets, annotated).loss


def to_one_hot(labels, class_count):
    return functional.one_hot(labels, class_count).movedim(-1, 1).float()


def test_cross_entropy_matches_torch_per_group_and_skips_ignored_voxels():
    generator = torch.Generator().manual_seed(0)
    logits = torch.randn(2, 5, 50, generator=generator)
    first, second = (torch.randint(class_count, (2, 50), generator=generator) for class_count in (3, 2))
    targets = torch.cat([to_one_hot(first, 3), to_one_hot(second, 2)], dim=1)
    first[:, :9], second[:, :9], targets[..., :9] = -100, -100, 0
    expected = (functional.cross_entropy(logits[:, :3], first) + functional.cross_entropy(logits[:, 3:], second)) / 2
    assert compute_loss(logits, targets, None, [3, 2], CROSS_ENTROPY) == pytest.approx(expected.item())


def test_dice_loss_matches_closed_form():
    loss = compute_loss(torch.zeros(1, 2, 4), to_one_hot(torch.tensor([[1, 1, 0, 0]]), 2), None, [2], DICE)
    assert loss == pytest.approx(1 - (2 * 1 + 1) / (4 * 0.25 + 2 + 1))


def test_sample_dice_averages_over_samples_and_skips_negative_ones():
    config = DICE.replace(dice_weight=0, sample_dice_weight=1)
    targets = to_one_hot(torch.tensor([[1, 1, 1, 1], [1, 0, 0, 0], [0, 0, 0, 0]]), 2)
    expected = (1 - (2 * 2 + 1) / (1 + 4 + 1) + 1 - (2 * 0.5 + 1) / (1 + 1 + 1)) / 3
    assert compute_loss(torch.zeros(3, 2, 4), targets, None, [2], config) == pytest.approx(expected)


def test_unannotated_structure_is_penalized_only_inside_other_structures():
    targets, partially_annotated = to_one_hot(torch.tensor([[0, 1]]), 3), torch.tensor([[True, True, False]])

    def compute_prediction_loss(prediction, annotated):
        return compute_loss(30 * to_one_hot(torch.tensor([prediction]), 3), targets, annotated, [3], LossConfig())

    assert compute_prediction_loss([2, 1], partially_annotated) == pytest.approx(0, abs=1e-6)
    assert compute_prediction_loss([2, 1], None) > 10
    assert compute_prediction_loss([0, 2], partially_annotated) > 10


def test_skip_dice_if_absent_removes_gradient_only_in_negative_batches():
    def compute_gradient(labels, skipped_names):
        logits = torch.zeros(1, 2, 4, requires_grad=True)
        config = DICE.replace(skip_dice_if_absent=skipped_names)
        compute_loss(logits, to_one_hot(torch.tensor([labels]), 2), None, [2], config).backward()
        return logits.grad

    assert compute_gradient([0, 0, 0, 0], []).any()
    assert not compute_gradient([0, 0, 0, 0], ["1"]).any()
    assert torch.equal(compute_gradient([0, 1, 0, 0], []), compute_gradient([0, 1, 0, 0], ["1"]))


def compute_example_loss(**options):
    """Four voxels with foreground probabilities 0.9, 0.6, 0.2 and 0.5. The first two are foreground."""
    foreground = torch.tensor([0.9, 0.6, 0.2, 0.5])
    defaults = {"cross_entropy_weight": 0, "dice_weight": 0, "squared_denominator": False, "smoothing": 1e-9}
    logits, targets = torch.stack([1 - foreground, foreground]).log()[None], to_one_hot(torch.tensor([[1, 1, 0, 0]]), 2)
    return compute_loss(logits, targets, None, [2], LossConfig(**defaults | options)).item()


def test_preset_losses_match_closed_form():
    focal = -(0.01 * math.log(0.9) + 0.16 * math.log(0.6) + 0.04 * math.log(0.8) + 0.25 * math.log(0.5)) / 4
    dice, background_dice = 2 * 1.5 / (2.2 + 2), 2 * 1.3 / (1.8 + 2)
    assert compute_example_loss(focal_weight=1) == pytest.approx(focal)
    assert compute_example_loss(dice_weight=1) == pytest.approx(1 - dice)
    assert compute_example_loss(tversky_weight=1) == pytest.approx(1 - dice)
    assert compute_example_loss(focal_weight=1, dice_weight=1) == pytest.approx(focal + 1 - dice)
    assert compute_example_loss(cross_entropy_weight=1) == pytest.approx(-math.log(0.9 * 0.6 * 0.8 * 0.5) / 4)
    mean_dice = (dice + background_dice) / 2
    assert compute_example_loss(dice_weight=1, include_background=True) == pytest.approx(1 - mean_dice)
    tversky = 1.5 / (1.5 + 0.3 * 0.7 + 0.7 * 0.5)  # 0.7 voxels of false positives, 0.5 of false negatives
    assert compute_example_loss(tversky_weight=1, tversky_alpha=0.3, tversky_beta=0.7) == pytest.approx(1 - tversky)
