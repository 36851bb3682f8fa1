"""Measure how often the out-of-distribution check rejects or flags valid validation cases, and invalid ones.

python benchmarks/input_checks.py DATASET_OR_TASK_DIRECTORY [...]
"""

import argparse
import itertools
import tempfile
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

import autoseg
from autoseg.core.geometry import Geometry, Volume
from autoseg.inference.quality.input_checks import (
    ImageSummary,
    TrainingStatistics,
    find_geometry_warning,
    find_intensity_warning,
)
from autoseg.io.formats.header import is_raster_image
from autoseg.planning.fingerprint import Fingerprint
from autoseg.planning.task_context import TaskContext, open_task
from autoseg.preprocessing.preprocessor import load_images
from autoseg.schemas.preprocessing import ChannelConfig
from autoseg.workspace.paths import TaskDirectory

ChannelVolumes = dict[str, Volume]


def summarize_volumes(volumes: ChannelVolumes) -> dict[str, ImageSummary]:
    return {name: ImageSummary.from_volume(volume) for name, volume in volumes.items()}


def crop_to_half(volume: Volume) -> Volume:
    bbox = tuple(slice(size // 4, size - size // 4) for size in volume.array.shape)
    return Volume(volume.array[bbox], volume.geometry.crop(bbox))


def pad_to_double(volume: Volume) -> Volume:
    margins = [size // 2 for size in volume.array.shape]
    bbox = tuple(slice(-margin, size + margin) for margin, size in zip(margins, volume.array.shape, strict=True))
    array = np.pad(volume.array, [(margin, margin) for margin in margins], constant_values=volume.array.min())
    return Volume(array, volume.geometry.crop(bbox))


def scale_spacing(volume: Volume, factor: float) -> Volume:
    affine = np.diag([factor, factor, factor, 1]) @ volume.geometry.affine
    return Volume(volume.array, Geometry(volume.geometry.shape, affine))


def generate_variants(
    volumes: ChannelVolumes, channels: Sequence[ChannelConfig], has_spacing: bool
) -> Iterator[tuple[str, ChannelVolumes]]:
    yield "valid: unmodified", volumes
    yield "valid: cropped to half", {name: crop_to_half(volume) for name, volume in volumes.items()}
    yield "valid: padded to double", {name: pad_to_double(volume) for name, volume in volumes.items()}
    for first, second in itertools.combinations(volumes, 2):
        yield f"{first} and {second} swapped", volumes | {first: volumes[second], second: volumes[first]}
    for channel in channels:
        if channel.modality == "other":
            continue
        values, geometry = volumes[channel.name].array.astype(np.float32), volumes[channel.name].geometry
        if channel.modality == "ct":
            for offset in (1024, -1024):
                yield f"CT offset by {offset:+}", volumes | {channel.name: Volume(values + offset, geometry)}
            soft_tissue = np.median(values[values > values.min() + 500]) if np.ptp(values) > 500 else 0
            windowed = ((values - soft_tissue + 200) * 255 / 400).clip(0, 255).astype(np.uint8)
            yield "CT windowed to 8 bits", volumes | {channel.name: Volume(windowed, geometry)}
        if channel.modality == "pet":  # 220 MBq in a patient of 75 kg
            yield "PET in Bq/ml", volumes | {channel.name: Volume(values * 2900, geometry)}
    for factor in (10, 0.1) if has_spacing else ():
        yield f"spacing times {factor}", {name: scale_spacing(volume, factor) for name, volume in volumes.items()}


def has_warning(
    statistics: TrainingStatistics, summaries: dict[str, ImageSummary], channels: Sequence[ChannelConfig]
) -> bool:
    return any(
        find_warning(summaries[channel.name], channel, statistics.channels[channel.name])
        for channel in channels
        for find_warning in (find_geometry_warning, find_intensity_warning)
    )


def measure_task(context: TaskContext) -> None:
    channels, fingerprint = context.plan.channels, Fingerprint.load(context.directory.fingerprint_path)
    outcomes: defaultdict[str, list[str]] = defaultdict(list)
    for validation_cases in context.plan.folds:
        statistics = TrainingStatistics.from_summaries(
            [
                {name: channel.to_summary() for name, channel in case.channels.items()}
                for case_name, case in fingerprint.cases.items()
                if case_name not in validation_cases
            ]
        )
        for case in context.get_cases(validation_cases):
            has_spacing = not is_raster_image(case.reference_path)
            for variant, volumes in generate_variants(load_images(case), channels, has_spacing):
                summaries = summarize_volumes(volumes)
                if errors := list(statistics.find_input_errors(summaries, channels)):
                    outcomes[variant].append("rejected")
                    if variant.startswith("valid"):
                        print(f"{case.name}, {variant}: {errors[0].channel} {errors[0].message}")
                else:
                    outcomes[variant].append("flagged" if has_warning(statistics, summaries, channels) else "accepted")
    for variant, values in outcomes.items():
        counts = f"rejected {values.count('rejected')}, flagged {values.count('flagged')} of {len(values)}"
        print(f"{context.directory.name}: {variant}: {counts}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("paths", type=Path, nargs="+")
    for path in parser.parse_args().paths:
        with tempfile.TemporaryDirectory() as workdir:
            is_task = TaskDirectory(path).record_path.exists()
            task_path = path if is_task else autoseg.plan(path, profile="laptop", workdir=workdir).folder
            measure_task(open_task(task_path, workdir))


if __name__ == "__main__":
    main()
