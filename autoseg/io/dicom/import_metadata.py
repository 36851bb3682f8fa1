"""The dataset.json of an imported dataset. An import applies only its own changes, so the user's edits remain."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from autoseg.core.errors import InputError
from autoseg.core.files import read_json, write_json

_UNFINISHED_MESSAGE = "This import is unfinished. Run it again."


class MetadataFile:
    def __init__(self, path: Path) -> None:
        self.path = path
        self._stored_content = read_json(path) if path.exists() else {}
        if not isinstance(self._stored_content, dict):
            raise InputError(f'{path} must contain an object with the keys "channel_names" and "labels". Restore it.')
        self._is_unfinished = self._stored_content.get("labels") == _UNFINISHED_MESSAGE
        content = self._stored_content.get("previous", {}) if self._is_unfinished else self._stored_content
        self.content: dict[str, Any] = dict(content)
        for key in ("channel_names", "labels", "unannotated"):
            if not isinstance(self.content.get(key, {}), dict):
                raise InputError(f'{path}: "{key}" must be an object, as the previous import wrote it. Restore it.')

    @property
    def channel_names(self) -> list[str]:
        names = self.content.get("channel_names", {})
        return [names[index] for index in sorted(names, key=lambda index: (len(index), index))]

    def mark_unfinished(self) -> None:
        """Write a dataset.json that `plan` rejects. Without one, it would infer metadata from the partial dataset."""
        if not self._is_unfinished:
            write_json(self.path, {"labels": _UNFINISHED_MESSAGE, "previous": self.content})
            self._is_unfinished = True

    @property
    def has_changed(self) -> bool:
        return self._is_unfinished or self.content != self._stored_content

    def save(self) -> None:
        if self.has_changed:
            write_json(self.path, self.content)

    def update_channels(
        self, names: Sequence[str], previous_optional: Collection[str], optional: Collection[str]
    ) -> None:
        """`names` are the import's channel names by index. dataset.json may have renamed them."""
        stored_names = dict(zip(names, self.channel_names, strict=False))
        added_names = {str(index): name for index, name in enumerate(names)}
        self.content["channel_names"] = added_names | self.content.get("channel_names", {})
        self.content["optional_channels"] = _merge_names(
            self.content.get("optional_channels", ()),
            [stored_names.get(name, name) for name in previous_optional],
            [stored_names.get(name, name) for name in optional],
        )

    def update_labels(self, added_names: Iterable[str], removed_names: Collection[str]) -> list[str]:
        """Return the structure names. Existing structures keep their label values."""
        stored_labels = self.content.get("labels", {"background": 0})
        labels = {name: value for name, value in stored_labels.items() if name not in removed_names}
        values = [item for value in labels.values() for item in (value if isinstance(value, list) else [value])]
        max_value = max((value for value in values if isinstance(value, int)), default=0)
        new_names = [name for name in added_names if name not in labels]
        self.content["labels"] = labels | {name: value for value, name in enumerate(new_names, start=max_value + 1)}
        return [name for name in self.content["labels"] if name.casefold() not in ("background", "ignore")]

    def update_patients(self, patient_by_case: Mapping[str, str], removed_cases: Collection[str]) -> None:
        patients = self.content.get("patients", {})
        if isinstance(patients, dict):  # otherwise it is the user's pattern
            grouped_cases = {case for cases in patients.values() if isinstance(cases, list) for case in cases}
            entries = {case: patient for case, patient in patient_by_case.items() if case not in grouped_cases}
            entries |= {case: patient for case, patient in patients.items() if case not in removed_cases}
            self.content["patients"] = dict(sorted(entries.items()))

    def update_unannotated(
        self, previous: Mapping[str, Sequence[str]], current: Mapping[str, Sequence[str]], structures: Collection[str]
    ) -> None:
        stored, merged = self.content.get("unannotated", {}), {}
        for case in sorted({*stored, *current}):
            names = _merge_names(stored.get(case, ()), previous.get(case, ()), current.get(case, ()))
            merged[case] = [name for name in names if name in structures]
        self.content["unannotated"] = {case: names for case, names in merged.items() if names}


def _merge_names(stored: Iterable[str], previous: Collection[str], current: Collection[str]) -> list[str]:
    """Apply the difference between `previous` and `current` to `stored`."""
    kept_names = [name for name in stored if name in current or name not in previous]
    return list(dict.fromkeys([*kept_names, *(name for name in current if name not in previous)]))
