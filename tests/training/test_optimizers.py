import math

import pytest
import torch

from autoseg.schemas.training import StageConfig
from autoseg.training.optimizers import compute_learning_rate_factor, orthogonalize_matrices


@pytest.mark.parametrize("shape", [(16, 200), (40, 9)])
def test_orthogonalization_keeps_singular_vectors_and_equalizes_singular_values(shape):
    matrix = torch.randn(shape, generator=torch.Generator().manual_seed(0)) * torch.logspace(-7, -6, shape[1])
    left, _, right = torch.linalg.svd(matrix, full_matrices=False)
    diagonalized = left.T @ orthogonalize_matrices([matrix.flip(0) * 5, matrix])[1] @ right.T
    assert diagonalized.diag().min() > 0.65
    assert diagonalized.diag().max() < 1.25
    torch.testing.assert_close(diagonalized, diagonalized.diag().diag(), atol=5e-3, rtol=0)
    assert not orthogonalize_matrices([torch.zeros(shape)])[0].any()


def test_learning_rate_warms_up_and_decays_to_nearly_zero():
    stage = StageConfig(steps=1000)
    factors = [compute_learning_rate_factor(step, stage) for step in range(1000)]
    assert factors.index(max(factors)) == 20
    assert factors[0] < 0.05
    assert math.isclose(factors[-1], 0.001)


def test_weight_averaging_limits_learning_rate_decay():
    def compute_factors(**options):
        return [compute_learning_rate_factor(step, StageConfig(steps=1000, **options)) for step in (250, 750, 999)]

    assert compute_factors() == pytest.approx([0.75, 0.25, 0.001])
    assert compute_factors(weight_averaging_fraction=0.3) == [0.75, 0.5, 0.5]
    optimizer = {"averaging_min_learning_rate_factor": 0.1}
    assert compute_factors(weight_averaging_fraction=0.3, optimizer=optimizer) == [0.75, 0.25, 0.1]
