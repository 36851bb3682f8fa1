"""The `onnx/` directory of a bundle: the networks, networks.json and the guide that documents its keys."""

import json
from collections.abc import Iterator, Sequence
from importlib import resources
from typing import Any

from autoseg.core.dataset import get_structure_groups
from autoseg.core.parallel import track_progress
from autoseg.inference.ensemble import group_by_config
from autoseg.inference.model import Model
from autoseg.inference.model_record import merge_channels
from autoseg.inference.postprocessing import Postprocessor
from autoseg.networks.onnx_export import to_onnx
from autoseg.networks.unet import OutputLayout
from autoseg.schemas.plan import ModelConfig
from autoseg.schemas.postprocessing import PostprocessingConfig
from autoseg.schemas.versioning import to_version_1_json


def generate_onnx_files(models: Sequence[Model], postprocessing: PostprocessingConfig) -> Iterator[tuple[str, bytes]]:
    """Yield `(member name, content)` pairs. Users' programs read networks.json, so it keeps its version 1 keys."""
    network_entries = {}
    for index, model in enumerate(track_progress(models, "Converting", unit="network")):
        content, relative_error = to_onnx(model.network, len(model.record.config.channels))
        network_entries[model] = f"{index}.onnx", float(f"{relative_error:.1g}")
        yield f"onnx/{index}.onnx", content
    structures = models[0].record.config.structures
    metadata = {
        "format": "autoseg-onnx",
        "version": 1,
        "reference": merge_channels([model.record.config for model in models])[0].name,
        "members": [
            _build_member_entry(group[0].record.config, dict(network_entries[model] for model in group))
            for group in group_by_config(models)
        ],
        "outputs": [[None, *group] for group in get_structure_groups(structures)],
        "structures": [to_version_1_json(structure) for structure in structures],
        **postprocessing.model_dump(mode="json"),
        "component_priors": to_version_1_json(Postprocessor.from_records([model.record for model in models]).priors),
    }
    yield "onnx/networks.json", json.dumps(metadata, indent=2).encode()
    yield "onnx/README.md", (resources.files("autoseg.inference.export") / "onnx_guide.md").read_bytes()


def _build_member_entry(config: ModelConfig, relative_errors: dict[str, float]) -> dict[str, Any]:
    """Describe the networks of one config. `relative_errors` maps each file to its deviation from PyTorch."""
    output_layout = OutputLayout(config)
    return {
        "networks": relative_errors,
        "channels": [to_version_1_json(channel) for channel in config.channels],
        "grid": to_version_1_json(config.grid),
        "multiple_of": [int(divisor) for divisor in config.network.size_divisor],
        "neighbours": config.network.context_slice_count,
        "patch": config.training.patch_size,
        "inference": to_version_1_json(config.inference),
        "mirrorings": [
            {"axis": axis, "outputs": output_layout.get_flip_permutation([axis])}
            for axis in config.training.stages[0].augmentation.mirror_axes
        ],
    }
