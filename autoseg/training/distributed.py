"""Data parallelism (DDP) for one fold under torchrun. A single process is rank 0 with world size 1."""

import atexit
import os
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import torch
from torch import Tensor, distributed, nn

from autoseg.core.errors import InputError
from autoseg.core.parallel import is_under_torchrun
from autoseg.networks.unet import ConvBlock

# Long, because the other ranks wait while rank 0 preprocesses or validates. torchrun detects failed ranks.
PROCESS_GROUP_TIMEOUT = timedelta(hours=24)


@dataclass(frozen=True)
class DistributedContext:
    device: torch.device
    rank: int = 0
    world_size: int = 1

    @classmethod
    def initialize(cls, device: torch.device) -> DistributedContext:
        """Under torchrun, join the process group and, on CUDA, select the GPU of LOCAL_RANK."""
        # Job schedulers also set WORLD_SIZE, for processes that are independent of each other.
        if not is_under_torchrun() or os.environ["WORLD_SIZE"] == "1":
            return cls(device)
        if device.type == "cuda":
            device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
            if device.index >= torch.cuda.device_count():
                raise InputError(
                    f"There is no {device} for rank {os.environ['RANK']}: {torch.cuda.device_count()} GPUs are "
                    "visible. Start one process per GPU."
                )
            torch.cuda.set_device(device)
        elif device.type != "cpu":
            raise InputError(f"Data parallelism (DDP) requires device cuda or cpu, got {device.type}. Use one process.")
        if not distributed.is_initialized():
            distributed.init_process_group("nccl" if device.type == "cuda" else "gloo", timeout=PROCESS_GROUP_TIMEOUT)
            atexit.register(distributed.destroy_process_group)
        return cls(device, distributed.get_rank(), distributed.get_world_size())

    @property
    def is_main_process(self) -> bool:
        """Only rank 0 writes files."""
        return self.rank == 0

    @property
    def partition(self) -> slice:
        """This rank's items of a sequence."""
        return slice(self.rank, None, self.world_size)

    def all_reduce_sum(self, values: Tensor) -> Tensor:
        """Return the differentiable sum over all ranks."""
        return values if self.world_size == 1 else _AllReduceSum.apply(values)

    def all_reduce_any(self, *flags: bool) -> list[bool]:
        """Return, for each flag, whether it is true on any rank. This synchronizes all ranks."""
        if self.world_size == 1:
            return list(flags)
        return self.all_reduce_sum(torch.tensor(flags, device=self.device).float()).bool().tolist()

    def barrier(self) -> None:
        self.all_reduce_any(False)

    def wrap_network(self, network: nn.Module) -> nn.Module:
        """Synchronize the gradients and the batch normalization statistics across ranks."""
        if self.world_size == 1:
            return network
        if self.device.type == "cuda":
            nn.SyncBatchNorm.convert_sync_batchnorm(network)
        else:
            for block in [module for module in network.modules() if isinstance(module, ConvBlock)]:
                block.norm = _CpuSyncBatchNorm(block.norm)
        return nn.parallel.DistributedDataParallel(network)


class _AllReduceSum(torch.autograd.Function):
    """Every rank computes the same loss, so gradients are `world_size` times too large. DDP divides by that."""

    @staticmethod
    def forward(context: Any, values: Tensor) -> Tensor:
        total = values.clone(memory_format=torch.contiguous_format)
        distributed.all_reduce(total)
        return total

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> Tensor:
        return _AllReduceSum.apply(gradient)


class _CpuSyncBatchNorm(nn.BatchNorm1d):
    """torch's SyncBatchNorm does not support the CPU."""

    running_mean: Tensor
    running_var: Tensor
    num_batches_tracked: Tensor

    def __init__(self, batch_norm: nn.Module) -> None:
        super().__init__(len(batch_norm.state_dict()["weight"]))
        self.load_state_dict(batch_norm.state_dict(keep_vars=True), assign=True)

    def forward(self, features: Tensor) -> Tensor:
        if not self.training:
            return nn.functional.batch_norm(features, self.running_mean, self.running_var, self.weight, self.bias)
        rows = features.movedim(1, -1).flatten(0, -2).float()
        sums = _AllReduceSum.apply(torch.stack([rows.sum(dim=0), rows.new_full(rows.shape[1:], len(rows))]))
        mean, row_count = sums[0] / sums[1], sums[1]
        centered = rows - mean
        squared_sum = _AllReduceSum.apply(centered.square().sum(dim=0))
        with torch.no_grad():
            self.running_mean.lerp_(mean, self.momentum or 0)
            self.running_var.lerp_(squared_sum / (row_count - 1), self.momentum or 0)
            self.num_batches_tracked.add_(1)
        output = torch.addcmul(self.bias, centered, (squared_sum / row_count + self.eps).rsqrt() * self.weight)
        return output.to(features.dtype).view(features.movedim(1, -1).shape).movedim(-1, 1)
