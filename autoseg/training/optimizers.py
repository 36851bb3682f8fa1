"""Muon for the inner convolutions, Adam for the other parameters, and the learning rate schedule."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from autoseg.networks.unet import UNet
from autoseg.schemas.training import OptimizerConfig, StageConfig

# The quintic Newton-Schulz iteration of Jordan et al. (2024). The coefficients are tuned for this iteration count.
_NEWTON_SCHULZ_COEFFICIENTS = (3.4445, -4.7750, 2.0315)
_NEWTON_SCHULZ_ITERATION_COUNT = 5


def orthogonalize_matrices(matrices: Sequence[Tensor]) -> list[Tensor]:
    """Return matrices with the same singular vectors, and singular values near 1. All need the same min(shape).

    Each iteration is a left multiplication, so all of them run on the small Gram matrices, in one batch.
    """
    wide_matrices = [matrix.T if matrix.shape[0] > matrix.shape[1] else matrix for matrix in matrices]
    linear, cubic, quintic = _NEWTON_SCHULZ_COEFFICIENTS
    gram = torch.stack([matrix @ matrix.T for matrix in wide_matrices])
    identity = torch.eye(gram.shape[1], device=gram.device)
    squared_norm = gram.diagonal(dim1=1, dim2=2).sum(dim=1)[:, None, None] + 1e-30
    gram, products = gram / squared_norm, identity / squared_norm.sqrt()
    for remaining_count in reversed(range(_NEWTON_SCHULZ_ITERATION_COUNT)):
        factor = torch.baddbmm(gram, gram, gram, beta=cubic, alpha=quintic).add_(identity, alpha=linear)
        if remaining_count:
            gram = factor @ gram @ factor
        products = factor @ products
    return [
        product @ matrix if wide_matrix is matrix else matrix @ product.T
        for product, matrix, wide_matrix in zip(products, matrices, wide_matrices, strict=True)
    ]


class Muon(torch.optim.Optimizer):
    """torch.optim.Muon does not accept convolution weights, and uses bfloat16 even where it is emulated."""

    def __init__(self, weights: list[torch.nn.Parameter], config: OptimizerConfig) -> None:
        super().__init__(weights, {"lr": config.muon_learning_rate})
        self.config = config
        self.weights_by_gram_size: dict[int, list[torch.nn.Parameter]] = {}
        for weight in weights:
            self.weights_by_gram_size.setdefault(min(len(weight), weight[0].numel()), []).append(weight)

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        learning_rate = torch.as_tensor(self.param_groups[0]["lr"])
        decay_factor = 1 - learning_rate * self.config.weight_decay
        for weights in self.weights_by_gram_size.values():
            updates = orthogonalize_matrices([self._apply_nesterov_momentum(weight) for weight in weights])
            for weight, update in zip(weights, updates, strict=True):
                kernels = weight.movedim(1, -1).mul_(decay_factor)
                scale = max(1, len(update) / update.shape[1]) ** 0.5
                kernels.addcmul_(update.view(kernels.shape), learning_rate, value=-scale)

    def _apply_nesterov_momentum(self, weight: Any) -> Tensor:
        """Update the momentum buffer of `weight`, and return the update direction as a matrix."""
        # With the input channels last, as they are in memory, flattening does not copy.
        gradient = weight.grad.movedim(1, -1).flatten(1)
        if not self.state[weight]:
            self.state[weight]["momentum"] = torch.zeros_like(gradient)
        momentum = self.state[weight]["momentum"].lerp_(gradient, 1 - self.config.momentum)
        return gradient.lerp(momentum, self.config.momentum)


def build_optimizers(network: UNet, config: OptimizerConfig) -> list[torch.optim.Optimizer]:
    muon_weights = network.get_inner_weights() if config.muon_learning_rate else []
    muon_weight_ids = set(map(id, muon_weights))
    adam_weights = [weight for weight in network.parameters() if id(weight) not in muon_weight_ids]
    is_cuda = adam_weights[0].is_cuda
    adam = torch.optim.Adam(
        adam_weights, config.adam_learning_rate, betas=config.adam_betas, foreach=not is_cuda, fused=is_cuda
    )
    return [Muon(muon_weights, config), adam] if muon_weights else [adam]


def scale_learning_rate(optimizer: torch.optim.Optimizer, factor: Tensor) -> None:
    """Set the learning rate to `factor` times its peak. On CUDA it is a tensor, so a graph replay can change it."""
    (group,), learning_rate = optimizer.param_groups, optimizer.defaults["lr"] * factor
    group["lr"] = learning_rate if learning_rate.is_cuda else float(learning_rate)
    group["capturable"] = learning_rate.is_cuda and torch.cuda.is_current_stream_capturing()


def compute_learning_rate_factor(step: int, stage: StageConfig) -> float:
    """Return the fraction of the peak learning rate at `step` of the stage: linear warmup, then linear decay."""
    config = stage.optimizer
    decay = 1 - step / stage.steps if config.linear_decay else 1.0
    if stage.weight_averaging_fraction:
        decay = max(decay, config.averaging_min_learning_rate_factor)
    return min(1.0, (step + 1) / (config.warmup_steps + 1)) * decay
