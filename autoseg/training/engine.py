"""A network with its loss and optimizers: one training step, and the tensors of a checkpoint."""

import functools
from collections.abc import Callable, Mapping

import torch
from torch import Tensor
from torch.optim.swa_utils import get_swa_multi_avg_fn

from autoseg.networks.device import autocast, copy_to_device
from autoseg.networks.unet import UNet
from autoseg.schemas.plan import ModelConfig
from autoseg.training.acceleration import (
    CudaGraphWrapper,
    check_gradient_against_cpu,
    compile_if_faster,
    release_memory,
)
from autoseg.training.augmentation.spatial import SpatialAugmenter
from autoseg.training.data.loader import PatchBatch, VoxelBuffer
from autoseg.training.distributed import DistributedContext
from autoseg.training.losses import LossOutput, SegmentationLoss
from autoseg.training.optimizers import build_optimizers, compute_learning_rate_factor, scale_learning_rate

# Part of the checkpoint format, in this spelling.
_OPTIMIZER_PREFIX = "optimiser"


class TrainingEngine:
    """Every `step` parameter counts from the start of the current stage."""

    def __init__(
        self, model_config: ModelConfig, seed: int, distributed: DistributedContext, dtype: torch.dtype
    ) -> None:
        self.model_config, self.distributed = model_config, distributed
        self.device, self.dtype = distributed.device, dtype
        self.network = UNet.from_config(model_config, seed)
        if self.device.type == "mps":  # its channels-last batch normalization has had wrong gradients
            self.network.memory_format = torch.contiguous_format
        self.network.to(self.device).to(memory_format=self.network.memory_format)
        self.forward: Callable[..., Tensor] = distributed.wrap_network(self.network)
        self.scaler = torch.amp.GradScaler(self.device.type, enabled=dtype == torch.float16)
        self.full_size_augmenter = SpatialAugmenter(model_config, self.device)
        self.begin_stage(0)

    def begin_stage(self, stage_index: int) -> None:
        self.stage = self.model_config.training.stages[stage_index]
        self.optimizers = build_optimizers(self.network, self.stage.optimizer)
        self.loss = SegmentationLoss(self.stage.loss, self.model_config, self.device, self.distributed.all_reduce_sum)
        self._initial_augmenter = self.full_size_augmenter
        if self.stage.initial_patch_size:
            self._initial_augmenter = SpatialAugmenter(self.model_config.to_initial_config(stage_index), self.device)
        self.best_weights: dict[str, Tensor] = {}
        self.averaged_weights: dict[str, Tensor] = {}
        self.cuda_graph: CudaGraphWrapper | None = None
        self._accelerated_training_mode: bool | None = None

    @property
    def augmenter(self) -> SpatialAugmenter:
        """The augmenter for the patch size of the current batch normalization mode."""
        return self._initial_augmenter if self.network.training else self.full_size_augmenter

    def configure_acceleration(self, step: int, batch: PatchBatch, remaining_steps: int) -> None:
        """Call before each step. A CUDA graph fixes the batch normalization mode and the patch size."""
        self._set_batch_norm_mode(step)
        if self._accelerated_training_mode == self.network.training:
            return
        self._accelerated_training_mode = self.network.training
        if self.device.type == "mps":
            cpu_network = self.copy_network().train(self.network.training)
            check_gradient_against_cpu(self.network, cpu_network, self.augmenter(batch)[0])
        if self.device.type != "cuda" or self.distributed.world_size > 1:
            return
        self.forward, self.cuda_graph = self.network, None
        release_memory(self.device)
        self.forward = compile_if_faster(self.network, self.augmenter(batch)[0], self.dtype, remaining_steps)
        release_memory(self.device)
        if not self.scaler.is_enabled():  # its overflow check synchronizes with the host, which cannot be captured
            self.cuda_graph = CudaGraphWrapper(self._get_step_function(batch), self.network.zero_grad)

    def _set_batch_norm_mode(self, step: int) -> None:
        is_training = not self.stage.is_batch_norm_frozen(step)
        if self.network.training != is_training:
            self.network.train(is_training)

    def step(self, step: int, batch: PatchBatch, learning_rate_scale: float = 1.0) -> LossOutput:
        self._set_batch_norm_mode(step)
        learning_rate_factor = learning_rate_scale * compute_learning_rate_factor(step, self.stage)
        inputs = [*(self.augmenter.copy_parameters(batch) if batch.is_resident else self.augmenter(batch))]
        inputs.append(copy_to_device(learning_rate_factor, self.device))
        annotated = [patch.annotated for patch in batch.patches]
        if self.cuda_graph or not all(flags.all() for flags in annotated):
            inputs.append(copy_to_device(annotated, self.device, torch.bool))
        output = LossOutput(*(self.cuda_graph or self._get_step_function(batch))(*inputs))
        if step >= self.stage.first_averaged_step:
            self._update_weight_average(step)
        return output

    def _get_step_function(self, batch: PatchBatch) -> Callable[..., LossOutput]:
        """Resident voxels keep their address and shape, so a CUDA graph can include their augmentation."""
        return functools.partial(self._augment_and_update, batch.voxels) if batch.is_resident else self._update_weights

    def _augment_and_update(
        self, voxels: VoxelBuffer, layouts: Tensor, parameters: Tensor, *inputs: Tensor
    ) -> LossOutput:
        return self._update_weights(
            *self.augmenter.resample_patches(voxels.images, voxels.labels, layouts, parameters), *inputs
        )

    def _update_weights(
        self, images: Tensor, targets: Tensor, learning_rate_factor: Tensor, annotated: Tensor | None = None
    ) -> LossOutput:
        with autocast(self.device, self.dtype):
            logits = self.forward(images)
        output = self.loss(logits, targets, annotated)
        self.scaler.scale(output.loss).backward()
        for optimizer in self.optimizers:
            scale_learning_rate(optimizer, learning_rate_factor)
            self.scaler.step(optimizer)
            optimizer.zero_grad()
        self.scaler.update()
        return LossOutput(output.loss.detach(), output.dice_terms)

    def _update_weight_average(self, step: int) -> None:
        """Average the weights and batch normalization statistics. After the stage's last step, load the average."""
        current = {name: tensor for name, tensor in self.network.state_dict().items() if tensor.is_floating_point()}
        if not self.averaged_weights:
            self.averaged_weights = {name: tensor.clone() for name, tensor in current.items()}
        averages = [self.averaged_weights[name] for name in current]
        get_swa_multi_avg_fn()(averages, list(current.values()), step - self.stage.first_averaged_step)
        if step == self.stage.steps - 1:
            self.network.load_state_dict(self.averaged_weights, strict=False)

    def is_finite(self) -> bool:
        return all(bool(tensor.isfinite().all()) for tensor in self.network.state_dict().values())

    def save_best_weights(self) -> None:
        self.best_weights = {name: tensor.to("cpu", copy=True) for name, tensor in self.network.state_dict().items()}

    def copy_network(self) -> UNet:
        """Return a copy on the CPU, without DDP, synchronized batch normalization or compilation."""
        network = UNet.from_config(self.model_config)
        network.load_state_dict(self.network.state_dict())
        return network

    def state_dict(self) -> dict[str, Tensor]:
        """Return the tensors of a checkpoint. Their names are a stored format."""
        sections = {"network": self.network.state_dict(), "best": self.best_weights, "mean": self.averaged_weights}
        if scaler_state := self.scaler.state_dict():
            sections["scaler"] = {name: torch.tensor(scaler_state[name]) for name in ("scale", "_growth_tracker")}
        for optimizer_index, optimizer in enumerate(self.optimizers):
            for weight_index, weight_state in optimizer.state_dict()["state"].items():
                sections[f"{_OPTIMIZER_PREFIX}{optimizer_index}/{weight_index}"] = weight_state
        return {f"{prefix}/{name}": tensor for prefix, tensors in sections.items() for name, tensor in tensors.items()}

    def load_state_dict(self, tensors: Mapping[str, Tensor]) -> None:
        def get_section(prefix: str) -> dict[str, Tensor]:
            return {name.removeprefix(prefix): tensor for name, tensor in tensors.items() if name.startswith(prefix)}

        self.network.load_state_dict(get_section("network/"))
        self.best_weights = get_section("best/")
        scaler_state = {name: tensor.item() for name, tensor in get_section("scaler/").items()}
        self.scaler.load_state_dict(self.scaler.state_dict() | scaler_state)
        self.averaged_weights = {
            name: tensor.to(self.device, copy=True) for name, tensor in get_section("mean/").items()
        }
        for optimizer_index, optimizer in enumerate(self.optimizers):
            state = {}
            for weight_index, weight in enumerate(optimizer.param_groups[0]["params"]):
                weight_state = get_section(f"{_OPTIMIZER_PREFIX}{optimizer_index}/{weight_index}/")
                # Saving drops the channels-last memory format, in which Adam's moments must match the weight.
                state[weight_index] = {
                    name: torch.empty_like(weight).copy_(tensor) if name.startswith("exp_avg") else tensor
                    for name, tensor in weight_state.items()
                }
            optimizer.load_state_dict({**optimizer.state_dict(), "state": state})
