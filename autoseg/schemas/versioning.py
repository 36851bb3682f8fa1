"""The base class of stored formats, and hashes that are stable across format versions.

To add a field, give it a default that reproduces the previous behavior, and never change that default. Stored files
then need no migration, compare equal, and keep their `compute_config_hash`. To rename, move or remove a key, see
`migrations`.
"""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, ClassVar, Self

from autoseg.core.files import compute_content_hash, read_json, write_json
from autoseg.core.records import FrozenModel
from autoseg.schemas.migrations import VERSION_1_KEYS, get_current_version, migrate_document


class VersionedSchema(FrozenModel):
    """A record that is stored with a format name and a version. Older versions are migrated in memory on read."""

    FORMAT: ClassVar[str]

    def to_json(self) -> dict[str, Any]:
        return {"format": self.FORMAT, "version": get_current_version(self.FORMAT), **self.model_dump(mode="json")}

    @classmethod
    def from_json(cls, value: Any, source: object) -> Self:
        """Migrate and validate `value`. `source` names it in error messages."""
        fields = migrate_document(value, cls.FORMAT, source)
        current_version = get_current_version(cls.FORMAT)
        if int(value["version"]) != current_version:
            source = f"{source} (version {value['version']}, read with the keys of version {current_version})"
        return cls.from_dict(fields, source)

    def save(self, path: Path) -> None:
        write_json(path, self.to_json())

    @classmethod
    def load(cls, path: Path) -> Self:
        return cls.from_json(read_json(path), path)


def compute_config_hash(*parts: Any) -> str:
    """Hash JSON values and models. Renaming a field, or adding one with a default, does not change the hash."""
    return compute_content_hash(*to_version_1_json(parts))


def to_version_1_json(value: Any) -> Any:
    """Convert `value` to JSON in which the models of `VERSION_1_KEYS` have their version-1 keys and nesting.

    A field that version 1 did not have is included only if it differs from its default.
    """
    if isinstance(value, FrozenModel):
        return _convert_model(value)
    if isinstance(value, Mapping):
        return {key: to_version_1_json(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [to_version_1_json(item) for item in value]
    return value


def _convert_model(model: FrozenModel) -> dict[str, Any]:
    schema_name = type(model).__name__
    fields = model.model_dump(mode="json", by_alias=False)
    fields |= {name: to_version_1_json(value) for name, value in model if _contains_model(value)}
    key_map = VERSION_1_KEYS.get(schema_name)
    if key_map is None:
        return fields
    converted = {old_key: fields[new_key] for old_key, new_key in key_map.items()}
    converted |= model.model_dump(mode="json", exclude=set(key_map.values()), exclude_defaults=True)
    if schema_name == "TrainingConfig":
        first_stage, *later_stages = converted.pop("stages")
        return first_stage | converted | {"later_stages": later_stages}
    if schema_name == "ModelConfig":
        configuration = {key: converted.pop(key) for key in VERSION_1_KEYS["Configuration"]}
        return converted | {"configuration": configuration}
    return converted


def _contains_model(value: Any) -> bool:
    if isinstance(value, Mapping):
        return any(map(_contains_model, value.values()))
    if isinstance(value, list | tuple):
        return any(map(_contains_model, value))
    return isinstance(value, FrozenModel)
