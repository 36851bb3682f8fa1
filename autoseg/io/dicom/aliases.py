"""The alias file: a user-editable mapping from ROI names to structure names."""

import json
import logging
import re
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path

from autoseg.core.errors import InputError
from autoseg.core.files import read_json, write_json
from autoseg.core.names import UNION_PREFIX, is_anatomical_term, standardize_name
from autoseg.io.datasets.listing import normalize_unicode
from autoseg.io.dicom.patient import DicomPatient

logger = logging.getLogger(__name__)

Aliases = dict[str, str | None]  # the structure name by ROI name; None excludes the ROI
_RESERVED_NAMES = ("background", "ignore")  # special labels in dataset.json


def update_alias_file(path: Path, patients: Iterable[DicomPatient]) -> Aliases:
    """Add a proposed structure name to the file at `path` for each new ROI name, and return all aliases."""
    aliases = read_aliases(path) if path.exists() else {}
    choices_by_standard_name: dict[str, set[str | None]] = defaultdict(set)
    for roi_name, structure_name in aliases.items():
        choices_by_standard_name[standardize_name(roi_name).casefold()].add(
            structure_name and structure_name.removeprefix(UNION_PREFIX)
        )
    identifiers_by_new_roi: dict[str, set[str]] = defaultdict(set)
    for patient in patients:
        roi_names = {roi_name for file in patient.structure_files for roi_name in file.roi_names.values()}
        for roi_name in roi_names - aliases.keys():
            identifiers_by_new_roi[roi_name] |= patient.identifiers
    canonical_names = {name.casefold(): name for name in get_alias_targets(aliases)}
    for roi_name in sorted(identifiers_by_new_roi):
        proposal = standardize_name(_remove_identifiers(roi_name, identifiers_by_new_roi[roi_name]))
        if proposal != standardize_name(roi_name):
            logger.warning('ROI name "%s" contains a patient\'s name or ID. Check its alias in %s.', roi_name, path)
        if len(previous_choices := choices_by_standard_name[proposal.casefold()]) == 1:
            aliases[roi_name] = next(iter(previous_choices))
        elif (proposal := proposal.lstrip(UNION_PREFIX)) and proposal.casefold() not in _RESERVED_NAMES:
            aliases[roi_name] = canonical_names.setdefault(proposal.casefold(), proposal)
        else:
            aliases[roi_name] = None
    if identifiers_by_new_roi:
        write_json(path, dict(sorted(aliases.items(), key=lambda entry: (not entry[1], entry[1] or "", entry[0]))))
    return aliases


def _remove_identifiers(roi_name: str, identifiers: set[str]) -> str:
    """Remove the patient's name and ID, which must not reach the dataset, from `roi_name`."""
    removable = (identifier for identifier in identifiers if len(identifier) > 2 and not is_anatomical_term(identifier))
    for identifier in sorted(removable, key=len, reverse=True):
        word_character = r"\d" if identifier.isdigit() else r"[^\W\d_]"
        word_start = rf"(?:(?<!{word_character})|(?<=[a-z])(?=[A-Z]))"
        roi_name = re.sub(rf"{word_start}(?i:{re.escape(identifier)})(?!{word_character})", " ", roi_name)
    return roi_name.strip()


def read_aliases(path: Path) -> Aliases:
    content = read_json(path)
    if not isinstance(content, dict):
        raise InputError(
            f'{path} must contain a JSON object such as {{"Lt Parotid": "Parotid_L"}}, got {type(content).__name__}.'
        )
    for roi_name, name in content.items():
        if (
            not isinstance(name, str | None)
            or str(name).strip().removeprefix(UNION_PREFIX).casefold() in (*_RESERVED_NAMES, "null")
            or name == UNION_PREFIX
        ):
            raise InputError(
                f'{path} maps "{roi_name}" to {json.dumps(name)}. Write a structure name in quotes, '
                "or null without quotes to exclude the ROI."
            )
    aliases = {roi_name.strip(): normalize_unicode(name or "").strip() or None for roi_name, name in content.items()}
    _check_capitalization(path, aliases)
    return aliases


def get_alias_targets(aliases: Aliases) -> list[str]:
    """Return the structure name of each ROI name that is not excluded."""
    return [name.removeprefix(UNION_PREFIX) for name in aliases.values() if name]


def _check_capitalization(path: Path, aliases: Aliases) -> None:
    canonical_names: dict[str, str] = {}
    for name in get_alias_targets(aliases):
        if (canonical_name := canonical_names.setdefault(name.casefold(), name)) != name:
            raise InputError(f'{path} has both "{canonical_name}" and "{name}". Use the same capitalization for both.')
