"""Compare autoseg's sliding window inference with running every window, and with a naive float32 implementation.

python benchmarks/tiling.py DATASET FOLD_DIRECTORY... [--cases N] [--patch-size D H W --overlap D H W]

Each fold is evaluated on its validation cases. The benchmark fails if the mean Dice is more than 0.1 points lower.
"""

import argparse
import itertools
import math
import sys
import time
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import torch
from speed_steps.autoseg_steps import schedule_every_window

from autoseg.cli.main import configure_allocator
from autoseg.core.dataset import get_structure_groups
from autoseg.core.geometry import get_relative_bbox, intersect_bboxes
from autoseg.core.segmentation import Crop, ProbabilityMaps
from autoseg.evaluation.metrics import compute_dice
from autoseg.inference.model import Model
from autoseg.inference.sliding_window.inferer import SlidingWindowInferer
from autoseg.io.datasets.discovery import find_dataset
from autoseg.networks.unet import OutputLayout
from autoseg.planning.task_context import load_reference_segmentation
from autoseg.preprocessing.preprocessor import PreprocessedCase, load_images, preprocess_case
from autoseg.preprocessing.registration.cache import register_channels
from autoseg.preprocessing.resampling.segmentations import resample_and_argmax
from autoseg.schemas.task import FoldRun


@torch.inference_mode()
def infer_naively(model: Model, case: PreprocessedCase) -> ProbabilityMaps:
    """Run every window, one at a time, at 50% overlap, through the unfused network. Shares no code with autoseg's."""
    config, geometry = model.record.config, case.geometry
    patch_size, margin, layout = config.training.patch_size, config.network.context_slice_count, OutputLayout(config)
    starts = [
        np.linspace(0, excess, math.ceil(excess / max(size / 2, 1)) + 1).round().astype(int)
        if excess > 0
        else [excess // 2]
        for excess, size in zip(np.subtract(geometry.shape, patch_size), patch_size, strict=True)
    ]
    gaussians = (np.exp(-32 * ((np.arange(size) - (size - 1) / 2) / size) ** 2) for size in patch_size)
    importance_weights = np.einsum("i,j,k", *gaussians).astype(np.float32)
    total, network = np.zeros((layout.channel_count, *geometry.shape), np.float32), model.network.eval()
    for corner in itertools.product(*starts):
        bbox = tuple(slice(start, start + size) for start, size in zip(corner, patch_size, strict=True))
        context_bbox = (slice(bbox[0].start - margin, bbox[0].stop + margin), *bbox[1:])
        window = np.stack([Crop(geometry.bbox, image).to_array(context_bbox) for image in case.images])
        logits = network(torch.from_numpy(window)[None])[0].contiguous()
        probabilities = torch.cat([group.softmax(0) for group in logits.split(layout.group_sizes)]).numpy()
        clipped_bbox = intersect_bboxes(bbox, geometry.bbox)
        total[:, *clipped_bbox] += (probabilities * importance_weights)[:, *get_relative_bbox(clipped_bbox, bbox)]
    total /= total[: layout.group_sizes[0]].sum(axis=0)
    maps = {name: Crop(geometry.bbox, total[channel]) for name, channel in layout.structure_channels.items()}
    return ProbabilityMaps(geometry, maps)


class EveryWindowInferer(SlidingWindowInferer):
    _screen_region = schedule_every_window


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("dataset", type=Path)
    parser.add_argument("folds", type=Path, nargs="+")
    parser.add_argument("--cases", type=int, help="maximum number of cases per fold")
    parser.add_argument("--patch-size", type=int, nargs=3, help="instead of the plan's")
    parser.add_argument("--overlap", type=int, nargs=3, help="in voxels, instead of the plan's")
    options = parser.parse_args()
    configure_allocator()
    cases = find_dataset(options.dataset).cases
    case_means, cpu_seconds, missed_count = [], np.zeros(3), 0
    for fold_directory in options.folds:
        model = Model.load(fold_directory / "model.safetensors")
        validation_cases = FoldRun.load(fold_directory / "run.json").validation_cases
        config = model.record.config
        config = config.replace(
            training=config.training.replace(patch_size=options.patch_size or config.training.patch_size),
            inference=config.inference.replace(window_overlap=options.overlap or config.inference.window_overlap),
        )
        model = replace(model, record=model.record.replace(config=config))
        structure_names = [structure.name for structure in config.structures]
        inferers = [partial(infer_naively, model)]
        for inferer_class in (EveryWindowInferer, SlidingWindowInferer):
            inferers.append(inferer_class(config, [model.network], torch.device("cpu")))
        for case in [case for case in cases if case.name in validation_cases][: options.cases]:
            volumes = load_images(case)
            preprocessed = preprocess_case(volumes, config, register_channels(volumes, config.channels))
            geometry = volumes[config.channels[0].name].geometry
            reference_masks = load_reference_segmentation(case, geometry, structure_names).masks
            dice = []
            for index, inferer in enumerate(inferers):
                if index and not case_means:
                    inferer(preprocessed)  # the first call compiles the convolution kernels
                start_time = time.process_time()
                probabilities = inferer(preprocessed)
                cpu_seconds[index] += time.process_time() - start_time
                masks = resample_and_argmax([probabilities], get_structure_groups(config.structures), geometry).masks
                dice.append([compute_dice(masks[name], mask) for name, mask in reference_masks.items()])
            naive_dice, every_window_dice, autoseg_dice = 100 * np.array(dice, float)
            missed_count += np.count_nonzero((naive_dice > 0) & ~(autoseg_dice > 0))
            case_means.append([np.nanmean(naive_dice), np.nanmean(every_window_dice), np.nanmean(autoseg_dice)])
    naive_mean, every_window_mean, autoseg_mean = np.nanmean(case_means, axis=0)
    row = {
        "Dataset": options.dataset.name,
        "Cases": str(len(case_means)),
        "Naive": f"{naive_mean:.2f}",
        "Every window": f"{every_window_mean:.2f}",
        "autoseg": f"{autoseg_mean:.2f}",
        "Worst case": f"{np.nanmin([means[2] - means[0] for means in case_means]):+.2f}",
        "Structures missed": str(missed_count),
        "CPU time / naive": f"{cpu_seconds[2] / cpu_seconds[0]:.2f}",
        "CPU time / every window": f"{cpu_seconds[2] / cpu_seconds[1]:.2f}",
    }
    print(f"| {' | '.join(row)} |\n|{'---|' * len(row)}\n| {' | '.join(row.values())} |")
    if autoseg_mean < naive_mean - 0.1 or missed_count:
        sys.exit("SlidingWindowInferer is less accurate than the naive implementation.")


if __name__ == "__main__":
    main()
