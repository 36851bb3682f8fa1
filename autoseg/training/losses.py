"""Cross-entropy, focal, Dice and Tversky losses over groups of structures, some of which may be unannotated."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from autoseg.networks.unet import OutputLayout
from autoseg.schemas.plan import ModelConfig
from autoseg.schemas.training import LossConfig


class LossOutput(NamedTuple):
    loss: Tensor
    dice_terms: Tensor  # (2, structures): the numerator and the denominator of each soft Dice


class SegmentationLoss:
    """The weighted sum of the terms in a LossConfig. Batch terms are computed over the batch of all ranks.

    A structure in `skip_dice_if_absent` gets no Dice gradient from a batch that does not contain it. For a structure
    that is hard to detect, an empty prediction would otherwise minimize the loss, and it would never be learned.
    """

    def __init__(
        self,
        config: LossConfig,
        model_config: ModelConfig,
        device: torch.device,
        all_reduce_sum: Callable[[Tensor], Tensor] = lambda sums: sums,
    ) -> None:
        layout = OutputLayout(model_config)
        self.config, self.all_reduce_sum, self.group_sizes = config, all_reduce_sum, layout.group_sizes
        self.structure_channels = torch.tensor(list(layout.structure_channels.values()), device=device)
        self.dice_channels = (
            torch.arange(layout.channel_count, device=device) if config.include_background else self.structure_channels
        )
        skipped = {channel for name, channel in layout.structure_channels.items() if name in config.skip_dice_if_absent}
        self.skip_if_absent = torch.tensor(
            [channel in skipped for channel in range(layout.channel_count)], device=device
        )

    def __call__(self, logits: Tensor, targets: Tensor, annotated: Tensor | None) -> LossOutput:
        """`targets` is (batch, outputs, voxels). `annotated` is (batch, outputs), or None if all are annotated."""
        config, sizes = self.config, self.group_sizes
        logits = logits.flatten(2).to(torch.float32, memory_format=torch.contiguous_format)
        groups = zip(
            logits.split(sizes, dim=1) if len(sizes) > 1 else [logits],
            targets.split(sizes, dim=1),
            [None] * len(sizes) if annotated is None else annotated[:, :, None].split(sizes, dim=1),
            strict=True,
        )
        sums = self.all_reduce_sum(torch.cat([self._compute_class_sums(*group) for group in groups], dim=1))
        cross_entropy, intersection, target_sum, prediction_sum, squared_sum = sums[:5]

        group_sums = zip(cross_entropy.split(sizes), target_sum.split(sizes), strict=True)
        loss = torch.stack([terms.sum() / voxel_counts.sum().clamp(min=1) for terms, voxel_counts in group_sums]).mean()
        dice_denominator = squared_sum if config.squared_denominator else prediction_sum + target_sum
        weighted_false_positives = config.tversky_alpha * (prediction_sum - intersection)
        weighted_false_negatives = config.tversky_beta * (target_sum - intersection)
        tversky_denominator = 2 * (intersection + (weighted_false_positives + weighted_false_negatives))
        for weight, denominator in (
            (config.dice_weight, dice_denominator),
            (config.tversky_weight, tversky_denominator),
        ):
            if weight:
                overlap = (2 * intersection + config.smoothing) / (denominator + config.smoothing)
                overlap = overlap.masked_fill(self.skip_if_absent & (target_sum == 0), 1)
                loss = loss + weight * (1 - overlap[self.dice_channels].mean())
        if config.sample_dice_weight:
            sample_loss_sum, sample_count = sums[5:, self.dice_channels]
            loss = loss + config.sample_dice_weight * (sample_loss_sum / sample_count).mean()
        return LossOutput(loss, torch.stack([2 * intersection, dice_denominator]).detach()[:, self.structure_channels])

    def _compute_class_sums(self, logits: Tensor, target: Tensor, annotated: Tensor | None) -> Tensor:
        """Return the sums over batch and voxels that the loss needs, of shape (terms, classes of one group)."""
        config, dims = self.config, (0, 2)
        log_probabilities = logits.log_softmax(dim=1)
        voxel_weights = target.sum(dim=1, keepdim=True)
        if annotated is not None:
            # Marginal loss: an unannotated structure may be anywhere in the background, so the two form one class.
            unannotated = log_probabilities[:, 1:].masked_fill(annotated[:, 1:], -torch.inf)
            background = torch.cat([log_probabilities[:, :1], unannotated], dim=1).logsumexp(dim=1, keepdim=True)
            log_probabilities = torch.cat([background, log_probabilities[:, 1:]], dim=1)
            voxel_weights = voxel_weights * annotated
        probabilities = log_probabilities.exp()
        log_likelihood, prediction = target * log_probabilities, probabilities * voxel_weights
        cross_entropy = -config.cross_entropy_weight * log_likelihood.sum(dims)
        if config.focal_weight:
            focal_factor = (1 - probabilities).clamp(min=0) ** config.focal_gamma
            cross_entropy = cross_entropy - config.focal_weight * (log_likelihood * focal_factor).sum(dims)
        unused = torch.zeros_like(cross_entropy)
        terms = [
            cross_entropy,
            (prediction * target).sum(dims),
            target.sum(dims),
            prediction.sum(dims) if config.tversky_weight or not config.squared_denominator else unused,
            prediction.square().sum(dims) + target.square().sum(dims) if config.squared_denominator else unused,
        ]
        if config.sample_dice_weight:
            sample_losses = self._compute_sample_dice_losses(prediction, target)
            terms += [sample_losses.sum(0), torch.full_like(unused, len(sample_losses))]
        return torch.stack(terms)

    def _compute_sample_dice_losses(self, prediction: Tensor, target: Tensor) -> Tensor:
        """Return shape (batch, classes), with 0 where a sample does not contain the class."""
        config, target_sum = self.config, target.sum(2)
        if config.squared_denominator:
            denominator = torch.linalg.vecdot(prediction, prediction) + torch.linalg.vecdot(target, target)
        else:
            denominator = prediction.sum(2) + target_sum
        dice = (2 * torch.linalg.vecdot(prediction, target) + config.smoothing) / (denominator + config.smoothing)
        return (1 - dice) * (target_sum > 0)
