"""Finds the files of an nnU-Net model in a directory or in an exported zip, without torch and without extracting."""

import hashlib
import json
import re
import zipfile
from collections.abc import Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path, PurePosixPath
from typing import IO, Any, Literal

from autoseg.core.errors import InputError, format_name_list
from autoseg.inference.export.bundle import MAX_MODEL_BYTES, MAX_MODEL_COUNT, RECORD_FILE, open_member
from autoseg.inference.nnunet.plans import NnunetConfiguration, NnunetPlans, NnunetSchema
from autoseg.schemas.postprocessing import PostprocessingConfig

PLANS_FILE, DATASET_FILE = "plans.json", "dataset.json"

_MAX_JSON_BYTES = 2**24
_FOLD_PATTERN = re.compile(r"fold_(\d+|all)")
# In order of preference. nnU-Net uses `checkpoint_best` only on request, and so must the user, by passing the file.
_CHECKPOINT_NAMES = ("checkpoint_final.safetensors", "checkpoint_final.pth")
# The files of a model directory that may be read.
_MEMBER_PATTERNS = ("*.json", "fold_*/checkpoint_*", "crossval_results_folds_*/postprocessing.json")


class _Postprocessing(NnunetSchema):
    postprocessing_fns: tuple[Literal["remove_all_but_largest_component_from_segmentation"], ...]
    postprocessing_kwargs: tuple[dict[Literal["labels_or_regions"], int | tuple[int | tuple[int, ...], ...]], ...]


@dataclass(frozen=True)
class _Archive:
    """A directory or a zip. Members are only ever opened by a name from this listing."""

    path: Path
    members: frozenset[PurePosixPath]

    def open_member(self, member: PurePosixPath, max_bytes: int = MAX_MODEL_BYTES) -> AbstractContextManager[IO[bytes]]:
        return open_member(self.path, str(member), max_bytes)

    def find_model_directories(self) -> list[PurePosixPath]:
        return sorted(
            member.parent
            for member in self.members
            if member.name == PLANS_FILE and self.find_checkpoints(member.parent, "checkpoint_*")
        )

    def find_checkpoints(self, directory: PurePosixPath, pattern: str) -> list[PurePosixPath]:
        return sorted(
            member
            for member in self.members
            if member.parent.parent == directory
            and _FOLD_PATTERN.fullmatch(member.parent.name)
            and member.match(pattern)
        )


@dataclass(frozen=True)
class NnunetSource:
    """One configuration: a directory named TRAINER__PLANS__CONFIGURATION, and the checkpoints to use from it."""

    archive: _Archive
    directory: PurePosixPath
    checkpoints: tuple[PurePosixPath, ...]

    @property
    def path(self) -> Path:
        return self.archive.path / self.directory

    @property
    def name(self) -> str:
        """The dataset's directory, such as Dataset027_ACDC, if it is present, otherwise the model's directory."""
        return next((part for part in self.path.parts[-2:] if re.match(r"Dataset\d+_", part)), self.path.name)

    @property
    def description(self) -> str:
        return f"{self.path} (nnU-Net: {', '.join(checkpoint.parent.name for checkpoint in self.checkpoints)})"

    @cached_property
    def plans(self) -> NnunetPlans:
        return NnunetPlans.from_dict(self.read_json(self.directory / PLANS_FILE), self.path / PLANS_FILE)

    @cached_property
    def previous_stage(self) -> NnunetSource | None:
        """The first stage of a cascade, from the sibling directory with the same trainer and plans."""
        prefix, _, name = self.path.name.rpartition("__")
        if name not in self.plans.configurations or not (stage_name := self.get_configuration(name).previous_stage):
            return None
        directory_name = f"{prefix}__{stage_name}"
        siblings = [
            directory for directory in self.archive.find_model_directories() if directory.name == directory_name
        ]
        if not siblings or self.get_configuration(stage_name).previous_stage:
            raise InputError(
                f"{self.path} is the second stage of a cascade, and requires a first stage in {directory_name} next "
                "to it. Copy or export both configurations."
            )
        return _create_source(self.archive, siblings[0])

    @cached_property
    def digests(self) -> list[str]:
        """The sorted SHA-256 digests of every file that determines the networks and their preprocessing."""
        digests = list(self.previous_stage.digests) if self.previous_stage else []
        for member in (self.directory / PLANS_FILE, self.directory / DATASET_FILE, *self.checkpoints):
            with self.archive.open_member(member) as stream:
                digests.append(hashlib.file_digest(stream, "sha256").hexdigest())  # type: ignore[call-overload]
        return sorted(digests)

    def get_configuration(self, name: str) -> NnunetConfiguration:
        return self.plans.resolve_configuration(name, self.path / PLANS_FILE)

    def read_json(self, member: PurePosixPath) -> Any:
        with self.archive.open_member(member, _MAX_JSON_BYTES) as stream:
            return json.load(stream)

    def read_postprocessing(self) -> PostprocessingConfig:
        """Read what `nnUNetv2_find_best_configuration` determined, on the most folds. Its pickle is never opened."""
        members = [
            member
            for member in self.archive.members
            if member.parent.parent == self.directory and member.match(_MEMBER_PATTERNS[-1])
        ]
        if not members:
            return PostprocessingConfig()
        member = max(members, key=lambda member: (len(member.parent.name), member))
        content = _Postprocessing.from_dict(self.read_json(member), self.archive.path / member)
        steps = [sorted(set(_flatten_labels(tuple(step.values())))) for step in content.postprocessing_kwargs]
        return PostprocessingConfig(largest_of_labels=steps)


def find_nnunet_source(path: Path) -> NnunetSource | None:
    """Return None unless `path` is an nnU-Net model, dataset or fold directory, a checkpoint, or an exported zip.

    `ZIP/MODEL_DIRECTORY_NAME` selects one configuration of a zip.
    """
    path = Path(path).absolute()
    if path.is_file() and path.name.startswith("checkpoint_") and _FOLD_PATTERN.fullmatch(path.parent.name):
        return _find_in_model_directory(path.parent.parent, path.parent.name, path.name)
    if path.is_dir():
        path = path.resolve()
        if _FOLD_PATTERN.fullmatch(path.name):
            return _find_in_model_directory(path.parent, path.name)
        return _find_in_model_directory(path) or _select_model(_list_directory(path), "")
    for zip_path, name in ((path, ""), (path.parent, path.name)):
        if zip_path.is_file() and zip_path.suffix != ".safetensors" and zipfile.is_zipfile(zip_path):
            return _select_model(_list_zip(zip_path), name)
    return None


def _find_in_model_directory(path: Path, fold_name: str = "", checkpoint_name: str = "") -> NnunetSource | None:
    if not (path / PLANS_FILE).is_file():
        return None
    # The archive is the parent, which also holds the first stage of a cascade.
    return _create_source(_list_directory(path.parent), PurePosixPath(path.name), fold_name, checkpoint_name)


def _list_directory(path: Path) -> _Archive:
    files = (file for pattern in _MEMBER_PATTERNS for file in path.glob(f"*/{pattern}"))
    return _Archive(path, frozenset(PurePosixPath(file.relative_to(path).as_posix()) for file in files))


def _list_zip(path: Path) -> _Archive:
    """A corrupt zip, or one of autoseg's, is listed as empty, and is left to the bundle reader."""
    try:
        with zipfile.ZipFile(path) as archive:
            names = archive.namelist()
    except zipfile.BadZipFile:
        names = []
    return _Archive(path, frozenset(() if RECORD_FILE in names else map(PurePosixPath, names)))


def _select_model(archive: _Archive, name: str) -> NnunetSource | None:
    """Without `name`, the archive must hold one model, or the two stages of one cascade."""
    directories = archive.find_model_directories()
    if not directories:
        return None
    selected = [directory for directory in directories if directory.name == name or not name]
    if len(selected) in (1, 2):
        sources = [_create_source(archive, directory) for directory in selected]
        for source in sources:
            if len(sources) == 1 or source.previous_stage in sources:
                return source
    raise InputError(
        f"{archive.path} holds the nnU-Net models {format_name_list([path.name for path in directories], 10)}. "
        f"Choose one, as in {archive.path / directories[0].name}."
    )


def _create_source(
    archive: _Archive, directory: PurePosixPath, fold_name: str = "", checkpoint_name: str = ""
) -> NnunetSource:
    """As in nnU-Net, the default is every numbered fold. `fold_all` is used only if there is none."""
    checkpoints: dict[str, PurePosixPath] = {}
    for name in [checkpoint_name] if checkpoint_name else _CHECKPOINT_NAMES:
        for member in archive.find_checkpoints(directory, name):
            checkpoints.setdefault(member.parent.name, member)
    if fold_name:
        fold_names = [name for name in checkpoints if name == fold_name]
    else:
        fold_names = sorted(checkpoints.keys() - {"fold_all"} or checkpoints)
    path = archive.path / directory
    if not fold_names:
        raise InputError(
            f"{path} has no {fold_name or 'fold_*'}/checkpoint_final.pth or .safetensors. "
            "Finish its training, or pass the path of another checkpoint file."
        )
    if len(fold_names) > MAX_MODEL_COUNT // 2:
        raise InputError(f"{path} has {len(fold_names)} folds, above the limit of {MAX_MODEL_COUNT // 2}.")
    if directory / DATASET_FILE not in archive.members:
        raise InputError(f"{path} has no {DATASET_FILE}. Copy the complete model directory.")
    return NnunetSource(archive, directory, tuple(checkpoints[name] for name in fold_names))


def _flatten_labels(labels: int | tuple[Any, ...]) -> Iterator[int]:
    if isinstance(labels, int):
        yield labels
    else:
        for item in labels:
            yield from _flatten_labels(item)
