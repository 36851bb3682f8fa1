"""A site's own ROI names and colors, which replace the model's in RTSTRUCT, SEG and .seg.nrrd files."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import Field, field_validator

from autoseg.core.errors import InputError, format_name_list
from autoseg.core.files import read_json
from autoseg.core.records import FrozenModel
from autoseg.io.datasets.listing import NameIndex
from autoseg.io.dicom.writer_options import check_roi_names
from autoseg.workspace.paths import PathLike

logger = logging.getLogger(__name__)

_ColorComponent = Annotated[int, Field(ge=0, le=255, strict=True)]


class _RoiStyle(FrozenModel):
    name: str | None = None
    color: tuple[_ColorComponent, _ColorComponent, _ColorComponent] | None = None

    @field_validator("color", mode="before")
    @classmethod
    def _parse_hexadecimal(cls, value: Any) -> Any:
        if not isinstance(value, str):
            return value
        try:
            red, green, blue = bytes.fromhex(value.removeprefix("#"))
        except ValueError:
            raise ValueError(f'expected "#rrggbb" or [red, green, blue], got {value!r}') from None
        return red, green, blue


@dataclass(frozen=True)
class RoiStyles:
    """Both mappings are keyed by the model's structure name."""

    names: Mapping[str, str] = field(default_factory=dict)
    colors: Mapping[str, tuple[int, int, int]] = field(default_factory=dict)

    @classmethod
    def from_argument(cls, argument: PathLike | Mapping[str, Any], structure_names: Sequence[str]) -> Self:
        """Parse a JSON file, or its content. One file may serve several models, so unknown keys only log a warning."""
        source, content = (
            ("names", argument) if isinstance(argument, Mapping) else (argument, read_json(Path(argument)))
        )
        if not isinstance(content, Mapping):
            raise InputError(
                f'{source} must be an object such as {{"Parotid_L": {{"name": "Lt Parotid", "color": "#ff8000"}}}}.'
            )
        index, unused_keys = NameIndex(structure_names), []
        styles: dict[str, _RoiStyle] = {}
        for key, value in content.items():
            style = _RoiStyle.from_dict({"name": value} if isinstance(value, str) else value, f'"{key}" in {source}')
            if (structure_name := index.find_name(key)) is None:
                unused_keys.append(key)
            elif structure_name in styles:
                raise InputError(f'"{key}" in {source} is a second entry for {structure_name}. Keep only one.')
            else:
                styles[structure_name] = style
        if unused_keys:
            logger.warning(
                "Entries of %s that match no predicted structure: %s.", source, format_name_list(unused_keys)
            )
        names = {name: style.name for name, style in styles.items() if style.name is not None}
        try:
            check_roi_names(names.get(name, name) for name in structure_names)
        except InputError as error:
            raise InputError(f"{source}: {error}") from error
        return cls(names, {name: style.color for name, style in styles.items() if style.color})

    def to_local_keys[Value](self, values: Mapping[str, Value]) -> dict[str, Value]:
        return {self.names.get(name, name): value for name, value in values.items()}
