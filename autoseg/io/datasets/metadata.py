"""Parsing dataset.json, in the Decathlon and nnU-Net formats, with autoseg's additional keys."""

import difflib
from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from fnmatch import fnmatch
from pathlib import Path
from typing import Annotated, Any, NamedTuple

from pydantic import Field

from autoseg.core.dataset import Channel, Pairing, Structure
from autoseg.core.errors import MAX_CHANNELS, MAX_STRUCTURES, InputError
from autoseg.core.records import FrozenModel
from autoseg.io.datasets.listing import normalize_unicode
from autoseg.io.labels import IGNORE_LABEL

NonEmptyName = Annotated[str, Field(min_length=1)]
LabelValue = Annotated[int, Field(ge=0, lt=2**32)]
PatientMap = dict[str, str | int | tuple[str, ...]]  # {case: patient} or {patient: [cases]}


class _DatasetJson(FrozenModel):
    """The keys that autoseg reads. Others, such as "numTraining" and "file_ending", are ignored."""

    channel_names: dict[int, NonEmptyName]
    labels: dict[NonEmptyName, tuple[LabelValue, ...]]
    regions_class_order: tuple[Annotated[LabelValue, Field(gt=0)], ...] = ()
    patients: str | PatientMap | None = None
    unannotated: dict[str, tuple[str, ...]] = Field(default_factory=dict)
    optional_channels: tuple[str, ...] = ()
    extra_labels: dict[NonEmptyName, dict[NonEmptyName, LabelValue]] = Field(default_factory=dict)
    pairing: Pairing | None = None
    ignored_files: tuple[NonEmptyName, ...] = ()


class ListedCase(NamedTuple):
    """An entry of "dataset", or of "training", where it has no name. Paths are relative to the dataset or absolute."""

    name: str | None
    images: tuple[Path, ...]
    label: Path


@dataclass(frozen=True)
class DatasetMetadata:
    source: object  # a path or a description, for error messages
    channels: tuple[Channel, ...]
    structures: tuple[Structure, ...]  # those in the main label files
    extra_labels: dict[str, tuple[Structure, ...]]  # by directory name
    ignore_value: int | None
    patients: str | PatientMap | None  # a string is a regular expression
    unannotated: dict[str, tuple[str, ...]]  # structure names by case name
    listed_cases: tuple[ListedCase, ...]
    pairing: Pairing | None
    ignored_files: tuple[str, ...]  # glob patterns

    def is_ignored(self, path: Path, root: Path) -> bool:
        """Whether a pattern matches the end of `path`, or of one of its directories below `root`."""
        patterns = (f"*/{pattern.removeprefix('./').rstrip('/')}" for pattern in self.ignored_files)
        return any(
            fnmatch(f"/{path.relative_to(root).as_posix()}", pattern + tail)
            for pattern in patterns
            for tail in ("", "/*")
        )

    @property
    def all_structures(self) -> tuple[Structure, ...]:
        return sum(self.extra_labels.values(), self.structures)


def parse_dataset_metadata(content: Any, source: object) -> DatasetMetadata:
    """Validate `content`, the decoded JSON. `source` identifies it in error messages."""
    dataset_json = _DatasetJson.from_dict(_to_nnunet_format(content, source), source)
    labels = dict(dataset_json.labels)
    ignore_names = [name for name in labels if name.strip().casefold() == IGNORE_LABEL]
    ignore_values = [value for name in ignore_names for value in labels.pop(name)]
    if len(ignore_values) > 1 or any(value in ignore_values for values in labels.values() for value in values):
        raise InputError(
            f'{source}: the label "ignore" needs a single value that no other label has, got {ignore_values}.'
        )
    metadata = DatasetMetadata(
        source=source,
        channels=_parse_channels(dataset_json, source),
        structures=_parse_structures(labels, dataset_json.regions_class_order, source),
        extra_labels={
            directory_name: _parse_structures({name: (value,) for name, value in values.items()}, (), source)
            for directory_name, values in dataset_json.extra_labels.items()
        },
        ignore_value=ignore_values[0] if ignore_values else None,
        patients=dataset_json.patients,
        unannotated={normalize_unicode(case_name): names for case_name, names in dataset_json.unannotated.items()},
        listed_cases=_parse_file_lists(content, source),
        pairing=dataset_json.pairing,
        ignored_files=dataset_json.ignored_files,
    )
    structure_names = [structure.name for structure in metadata.all_structures]
    _check_count(len(structure_names), MAX_STRUCTURES, "structures", source)
    _check_unique((normalize_unicode(name).casefold() for name in structure_names), "the structure name", source)
    unannotated_names = {name for names in dataset_json.unannotated.values() for name in names}
    check_known_names(unannotated_names, structure_names, "unannotated", source)
    return metadata


def check_known_names(names: Iterable[str], known_names: Iterable[str], json_key: str, source: object) -> None:
    """Raise InputError if any of `names`, which `source` lists under `json_key`, is not in `known_names`."""
    known_names = set(known_names)
    if unknown_names := sorted(set(names) - known_names):
        close_matches = difflib.get_close_matches(unknown_names[0], sorted(known_names), n=1)
        suggestion = f"Did you mean {close_matches[0]!r}? " if close_matches else ""
        raise InputError(
            f'{source} lists {", ".join(map(repr, unknown_names[:5]))} under "{json_key}", which the dataset does '
            f"not have. {suggestion}Correct or remove the entry."
        )


def _to_nnunet_format(content: Any, source: object) -> dict[str, Any]:
    """Return the supported keys in nnU-Net v2's format, with every label's values in a list."""
    if not isinstance(content, dict):
        raise InputError(
            f'{source} must contain an object with the keys "channel_names" and "labels", got {type(content).__name__}.'
        )
    for unknown_key in content.keys() - _DatasetJson.model_fields.keys():
        for known_key in difflib.get_close_matches(unknown_key.lower(), _DatasetJson.model_fields, n=1, cutoff=0.8):
            if abs(len(unknown_key) - len(known_key)) <= 2 and not unknown_key.startswith(("num", "n_")):
                raise InputError(f'{source} has the unknown key "{unknown_key}". Write "{known_key}", or remove it.')
    fields = {name: content[name] for name in _DatasetJson.model_fields if name in content}
    if "modality" in content:
        fields.setdefault("channel_names", content["modality"])
    if isinstance(fields.get("channel_names"), list):
        fields["channel_names"] = dict(enumerate(fields["channel_names"]))
    if isinstance(labels := fields.get("labels"), dict):
        pairs = list(labels.items())
        if all(value.isdecimal() and isinstance(name, str) for value, name in pairs):  # the Decathlon's {value: name}
            pairs = [(name, value) for value, name in pairs]
            _check_unique((name for name, _ in pairs), "the structure name", source)
        fields["labels"] = {name: value if isinstance(value, list) else [value] for name, value in pairs}
    return fields


def _parse_channels(dataset_json: _DatasetJson, source: object) -> tuple[Channel, ...]:
    indices = sorted(dataset_json.channel_names)
    _check_count(len(indices), MAX_CHANNELS, "channels", source)
    if indices != list(range(len(indices))):
        raise InputError(f"{source} has the channel indices {indices}. Use 0, 1, 2, ...")
    names: list[str] = []
    for index, name in sorted(dataset_json.channel_names.items()):
        # In nnU-Net, the name only selects the normalization scheme, so it need not be unique.
        names.append(f"{name}_{index}" if name.casefold() in map(str.casefold, names) else name)
    _check_unique(map(str.casefold, names), "the channel name", source)
    check_known_names(dataset_json.optional_channels, names, "optional_channels", source)
    if names[0] in dataset_json.optional_channels:
        raise InputError(
            f'{source} lists {names[0]} under "optional_channels", but outputs are written on the grid of '
            "the first channel. Assign index 0 to a channel that every case has."
        )
    return tuple(
        Channel(
            name=name, optional=name in dataset_json.optional_channels, pairing=dataset_json.pairing if index else None
        )
        for index, name in enumerate(names)
    )


def _parse_structures(
    labels: dict[str, tuple[int, ...]], class_order: tuple[int, ...], source: object
) -> tuple[Structure, ...]:
    labels = {name: values for name, values in labels.items() if set(values) != {0}}
    for name, values in labels.items():
        if name.casefold() == "background" or not values or 0 in values:
            raise InputError(
                f'{source} assigns "{name}" the values {list(values)}. '
                "Use 0 for the background, and values above 0 for every structure."
            )
    if all(len(values) == 1 for values in labels.values()):
        _check_unique((values[0] for values in labels.values()), "the label value", source)
        return tuple(Structure(name=name, value=labels[name][0]) for name in sorted(labels, key=labels.__getitem__))
    if len(class_order) != len(labels):
        raise InputError(
            f'{source} has {len(labels)} regions and {len(class_order)} values in "regions_class_order". '
            "List the output label value of each region there, outermost first."
        )
    # Assign each value to the smallest region that contains it, which is robust to tools that sort the JSON keys.
    names = [min(labels, key=lambda name: (value not in labels[name], len(labels[name]))) for value in class_order]
    has_duplicates = len(set(names)) < len(names)
    if has_duplicates or any(value not in labels[name] for name, value in zip(names, class_order, strict=True)):
        names = list(labels)
    regions = tuple(
        Structure(name=name, value=value, region=labels[name]) for name, value in zip(names, class_order, strict=True)
    )
    _check_class_order(regions, source)
    return regions


def _check_class_order(regions: tuple[Structure, ...], source: object) -> None:
    """Writing the regions into one label map, in order, must keep each voxel in the regions that it was in."""
    regions_by_value = defaultdict(list)
    for region in regions:
        for value in region.region:
            regions_by_value[value].append(region)
    for value, containing_regions in regions_by_value.items():
        output_value = containing_regions[-1].value
        if regions_by_value.get(output_value) != containing_regions:
            raise InputError(
                f'{source}: with "regions_class_order" {[region.value for region in regions]}, voxels of value {value} '
                f"would be predicted as {output_value}, which is in other regions. List the regions outermost first, "
                "and give each a value that it contains and no later region does."
            )


def _parse_file_lists(content: dict[str, Any], source: object) -> tuple[ListedCase, ...]:
    if isinstance(cases := content.get("dataset"), dict) and any(isinstance(entry, dict) for entry in cases.values()):
        return tuple(_parse_listed_case(normalize_unicode(name), entry, source) for name, entry in cases.items())
    entries = content["training"] if isinstance(content.get("training"), list) else []
    return tuple(
        _parse_listed_case(None, entry, source) for entry in entries if isinstance(entry, dict) and entry.get("label")
    )


def _parse_listed_case(name: str | None, entry: Any, source: object) -> ListedCase:
    fields = entry if isinstance(entry, dict) else {}
    images, label = fields.get("images", fields.get("image")), fields.get("label")
    paths = [*images, label] if isinstance(images, list) and images else [images, label]
    if not all(isinstance(path, str) and path and "\0" not in path for path in paths):
        raise InputError(f'{source} has the entry {entry}. Write it as {{"images": ["path", ...], "label": "path"}}.')
    *image_paths, label_path = (Path(str(path).replace("\\", "/")) for path in paths)
    return ListedCase(name, tuple(image_paths), label_path)


def _check_count(count: int, max_count: int, noun: str, source: object) -> None:
    if not 1 <= count <= max_count:
        raise InputError(f"{source} has {count} {noun}. List at least 1 and at most {max_count}.")


def _check_unique(items: Iterable[object], description: str, source: object) -> None:
    if duplicates := [item for item, count in Counter(items).items() if count > 1]:
        raise InputError(f"{source} has {description} {duplicates[0]!r} more than once. Make it unique.")
