"""Loading of the voxels that a batch of patches reads onto the device, without synchronizing with it."""

import itertools
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from autoseg.core.geometry import BoundingBox, get_bbox_shape
from autoseg.networks.device import move_to_device
from autoseg.planning.cost_model import RUNTIME_BYTES, estimate_training_bytes
from autoseg.preprocessing.cache import CachedCase
from autoseg.schemas.plan import ModelConfig
from autoseg.training.augmentation.affine import is_augmentation_in_plane
from autoseg.training.data.sampler import PatchSpec

# Copying is limited by memory bandwidth, so more threads would not help.
_PREFETCH_THREAD_COUNT = 4
_UNIT_CUBE_CORNERS = np.array(list(itertools.product((0, 1), repeat=3)))


class VoxelBuffer(NamedTuple):
    """Regions of several cases, flattened and concatenated."""

    images: Tensor  # (channels, voxels)
    labels: Tensor  # (groups, voxels)
    layouts: np.ndarray  # (regions, 4): three strides, and the offset at which the case's voxel (0, 0, 0) would be

    def to_device(self, device: torch.device) -> VoxelBuffer:
        return VoxelBuffer(move_to_device(self.images, device), move_to_device(self.labels, device), self.layouts)


class PatchBatch(NamedTuple):
    patches: list[PatchSpec]
    voxels: VoxelBuffer  # with one layout per patch
    is_resident: bool = False  # every batch of the loader has the same `voxels.images` and `voxels.labels`


def fits_on_device(cases: Sequence[CachedCase], model_config: ModelConfig, device: torch.device) -> bool:
    """Whether `device` is a CUDA GPU with enough free memory for all `cases` in addition to training."""
    data_bytes = sum(case.images.nbytes + case.labels.nbytes for case in cases)
    required_bytes = data_bytes + 1.3 * estimate_training_bytes(model_config) + RUNTIME_BYTES
    return device.type == "cuda" and required_bytes < 0.9 * torch.cuda.mem_get_info(device)[0]


class PatchLoader:
    """If `resident`, all cases stay on the device. Otherwise each batch's regions are copied, prefetched for a GPU.

    Prefetching uses threads: copying releases the GIL, and threads need neither shared memory nor a `__main__` guard.
    """

    def __init__(
        self, cases: Sequence[CachedCase], model_config: ModelConfig, device: torch.device, resident: bool
    ) -> None:
        self.cases, self.device = cases, device
        # One voxel of margin along each interpolated axis allows for float32 rounding.
        self.margin = np.array([0 if is_augmentation_in_plane(model_config) else 1, 1, 1])
        self.thread_count = 0 if resident or device.type == "cpu" else _PREFETCH_THREAD_COUNT
        self.resident_voxels = self._load_all_cases() if resident else None

    def __call__(self, patch_batches: Iterable[list[PatchSpec]]) -> Iterator[PatchBatch]:
        if not self.thread_count:
            for patches in patch_batches:
                yield PatchBatch(patches, self._load_voxels(patches).to_device(self.device), bool(self.resident_voxels))
            return
        pending: deque[tuple[list[PatchSpec], Future[VoxelBuffer]]] = deque()
        patch_batches = iter(patch_batches)
        # Pinning memory creates a context on the thread's current GPU, which is cuda:0 in a new thread. -1 is a no-op.
        gpu = self.device if self.device.type == "cuda" and self.device.index else -1
        with ThreadPoolExecutor(self.thread_count, initializer=torch.cuda.set_device, initargs=(gpu,)) as pool:
            while True:
                for patches in itertools.islice(patch_batches, self.thread_count + 1 - len(pending)):
                    pending.append((patches, pool.submit(self._load_voxels, patches)))
                if not pending:
                    return
                patches, future = pending.popleft()
                yield PatchBatch(patches, future.result().to_device(self.device))

    def _load_voxels(self, patches: list[PatchSpec]) -> VoxelBuffer:
        case_indices = [patch.case_index for patch in patches]
        if self.resident_voxels:
            return self.resident_voxels._replace(layouts=self.resident_voxels.layouts[case_indices])
        cases = [self.cases[index] for index in case_indices]
        bboxes = [self._compute_source_bbox(patch) for patch in patches]
        voxels, spans = _allocate_buffer(cases, bboxes, pin_memory=self.device.type == "cuda")
        for case, bbox, span in zip(cases, bboxes, spans, strict=True):
            for target, source in ((voxels.images, case.images), (voxels.labels, case.labels)):
                target[:, span].unflatten(1, get_bbox_shape(bbox)).numpy()[:] = source[:, *bbox]
        return voxels

    def _compute_source_bbox(self, patch: PatchSpec) -> BoundingBox:
        corners = (_UNIT_CUBE_CORNERS * (patch.input_size - 1)) @ patch.affine[:, :3].T + patch.affine[:, 3]
        max_index = np.array(self.cases[patch.case_index].labels.shape[1:]) - 1
        low = (np.floor(corners.min(axis=0)) - self.margin).clip(0, max_index)
        high = (np.ceil(corners.max(axis=0)) + self.margin).clip(0, max_index)
        return tuple(slice(int(first), int(last) + 1) for first, last in zip(low, high, strict=True))

    def _load_all_cases(self) -> VoxelBuffer:
        bboxes = [tuple(slice(0, size) for size in case.labels.shape[1:]) for case in self.cases]
        voxels, spans = _allocate_buffer(self.cases, bboxes, device=self.device)
        for case, span in zip(self.cases, spans, strict=True):
            voxels.images[:, span] = torch.from_numpy(case.images.copy()).flatten(1)
            voxels.labels[:, span] = torch.from_numpy(case.labels.copy()).flatten(1)
        return voxels


def _allocate_buffer(
    cases: Sequence[CachedCase],
    bboxes: Sequence[BoundingBox],
    device: torch.device | None = None,
    pin_memory: bool = False,
) -> tuple[VoxelBuffer, list[slice]]:
    """Return an uninitialized buffer, and the span of each bounding box along its voxel axis."""
    layouts, spans, voxel_count = [], [], 0
    for bbox in bboxes:
        depth, height, width = get_bbox_shape(bbox)
        strides = (height * width, width, 1)
        offset = voxel_count - sum(span.start * stride for span, stride in zip(bbox, strides, strict=True))
        layouts.append((*strides, offset))
        spans.append(slice(voxel_count, voxel_count + depth * height * width))
        voxel_count = spans[-1].stop
    images, labels = (
        torch.empty(
            len(array), voxel_count, dtype=getattr(torch, array.dtype.name), device=device, pin_memory=pin_memory
        )
        for array in (cases[0].images, cases[0].labels)
    )
    return VoxelBuffer(images, labels, np.array(layouts)), spans
