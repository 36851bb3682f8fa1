"""Grouping cases by patient."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence

from autoseg.core.dataset import Case
from autoseg.core.errors import InputError
from autoseg.io.datasets.listing import normalize_unicode
from autoseg.io.datasets.metadata import DatasetMetadata, PatientMap, check_known_names
from autoseg.io.datasets.slice_series import is_slice_series

# A larger group is a patient only if its name says so, or if there are enough groups for cross-validation.
MAX_CASES_PER_PATIENT = 6
_MIN_LARGE_GROUP_COUNT = 5
_MAX_NUMBERS_IN_PREFIX = 4
_PATIENT_PREFIX = re.compile(r"(?:^|[^a-z])(?:patient|pat|pt|subject|subj|sub)[_\-. ]?\d+$", re.IGNORECASE)
_SCAN_PREFIX = re.compile(r"(?:^|[^a-z])(?:case|scan|vol|volume|id|p)[_\-. ]?\d+$", re.IGNORECASE)
_SITE_PREFIX = re.compile(r"(?:site|cent(?:er|re)|hospital|scanner|vendor|cohort|batch|set)[_\-. ]?\d+$", re.IGNORECASE)
# The part of a name that distinguishes images of one patient.
_WITHIN_PATIENT_PART = re.compile(
    r"[_\-. ]*(?:slice|frame|tile|patch|visit|timepoint|phase|(?<![a-z])(?:slc?|z|ses|run|tp|week|day))[_\-. ]?\d+",
    re.IGNORECASE,
)
_NUMBERED_NAME = re.compile(r"(.*?[^\d_\-. ])[_\-. ]*(\d{1,18})")
_BIDS_SUBJECT = re.compile(r"sub-[a-z0-9]+(?=_(?:ses|run)-|$)", re.IGNORECASE)


def find_patients(case_names: Sequence[str], metadata: DatasetMetadata) -> tuple[dict[str, str], str]:
    """Return the patient ID of each case, and a noun phrase that describes the source of the IDs."""
    return _find_patients(case_names, case_names, metadata)


def find_dataset_patients(
    labeled_names: Sequence[str], unlabeled_names: Sequence[str], metadata: DatasetMetadata
) -> tuple[dict[str, str], str]:
    """Like `find_patients`, but the IDs of the labeled cases do not depend on the unlabeled ones."""
    all_names = [*labeled_names, *unlabeled_names]
    patient_by_case, description = _find_patients(labeled_names, all_names, metadata)
    if unlabeled_names:
        group_by_case, _ = _find_patients(all_names, all_names, metadata)
        patient_by_group = {group_by_case[name]: patient_by_case[name] for name in labeled_names}
        for name in unlabeled_names:
            patient_by_case[name] = patient_by_group.get(group_by_case[name], group_by_case[name])
    return patient_by_case, description


def group_numbered_cases(cases: Sequence[Case]) -> tuple[list[Case], str] | None:
    """Make `anna` the patient of anna_0 and anna_1, if the labeled cases show that such prefixes name patients.

    Return the cases and the source of their patient IDs, or None if the prefixes may name sites or classes.
    """
    cases_by_prefix = _group_by_word_prefix(case for case in cases if case.labels)
    groups = [group for group in cases_by_prefix.values() if len(group) > 1]
    if not groups or len(cases_by_prefix) < 2:
        return None
    # Sites and classes are few and large, or share one sequence of numbers.
    has_small_groups = max(map(len, groups)) <= max(MAX_CASES_PER_PATIENT, len(cases_by_prefix))
    has_repeated_numbers = len(set(map(min, cases_by_prefix.values()))) <= len(cases_by_prefix) / 2
    if len(cases_by_prefix) >= _MIN_LARGE_GROUP_COUNT and has_small_groups and has_repeated_numbers:
        description = "the prefix of case names"
    elif is_slice_series([group[number].reference_path for number in sorted(group)] for group in groups):
        description = "the prefix of consecutive slices"
    else:
        return None
    patient_by_case = {case.name: match[1] for case in cases if (match := _NUMBERED_NAME.fullmatch(case.name))}
    example = groups[0][min(groups[0])].name
    return (
        [case.replace(patient=patient_by_case.get(case.name, case.patient)) for case in cases],
        f"{description} ({example} is {patient_by_case[example]})",
    )


def _group_by_word_prefix(cases: Iterable[Case]) -> dict[str, dict[int, Case]]:
    """Index the cases whose names end in a number by the rest of the name, and by that number."""
    cases_by_prefix: dict[str, dict[int, Case]] = defaultdict(dict)
    for case in cases:
        if match := _NUMBERED_NAME.fullmatch(case.name):
            cases_by_prefix[match[1]][int(match[2])] = case
    return cases_by_prefix


def _find_patients(
    case_names: Sequence[str], known_names: Sequence[str], metadata: DatasetMetadata
) -> tuple[dict[str, str], str]:
    rule, descriptions = metadata.patients, []
    patient_by_case = {}
    if isinstance(rule, str):
        patient_by_case = _group_by_pattern(case_names, rule, metadata.source)
        descriptions.append(f'the "patients" pattern {rule} in dataset.json')
    elif rule:
        patient_by_case = _group_by_map(known_names, rule, metadata.source)
        descriptions.append('the "patients" map in dataset.json')
    if inferred_patients := infer_patients([name for name in case_names if name not in patient_by_case]):
        case_counts = Counter(inferred_patients.values())
        example = next(case_name for case_name, patient in inferred_patients.items() if case_counts[patient] > 1)
        descriptions.append(f"the numbered prefix of case names ({example} is {inferred_patients[example]})")
    patient_by_case |= inferred_patients
    description = " and ".join(descriptions) or "the case names (one patient per case)"
    return {case_name: patient_by_case.get(case_name, case_name) for case_name in case_names}, description


def infer_patients(case_names: Sequence[str]) -> dict[str, str]:
    """Return the patient IDs that the names imply, or {} if each case is its own patient."""
    subjects = [_BIDS_SUBJECT.match(name) for name in case_names]
    if all(subjects):
        subject_by_case = {name: match[0] for name, match in zip(case_names, subjects, strict=True) if match}
        return subject_by_case if len(set(subject_by_case.values())) < len(case_names) else {}
    prefix_by_case = _group_by_numbered_prefix(case_names)
    base_by_case = {name: _WITHIN_PATIENT_PART.sub("", name).strip("_-. ") or name for name in case_names}
    base_names = sorted(set(base_by_case.values()))
    pairs = {(base, prefix_by_case.get(name, name)) for name, base in base_by_case.items()}
    if len(pairs) == len(base_names) or len(base_names) == 1:  # the prefixes keep each base name together
        return prefix_by_case
    prefix_by_base = _group_by_numbered_prefix(base_names)
    return {name: prefix_by_base.get(base, base) for name, base in base_by_case.items()}


def _group_by_pattern(case_names: Sequence[str], pattern: str, source: object) -> dict[str, str]:
    try:
        regex = re.compile(normalize_unicode(pattern))
    except re.error as error:
        raise InputError(
            f'{source}: the "patients" pattern {pattern} is not a valid regular expression ({error}). Correct it.'
        ) from error
    matches = {case_name: match for case_name in case_names if (match := regex.search(case_name))}
    if not matches:
        raise InputError(
            f'{source}: the "patients" pattern {pattern} matches no case, such as {case_names[0]}. Correct it.'
        )
    return {case_name: "_".join(filter(None, match.groups())) or match[0] for case_name, match in matches.items()}


def _group_by_map(case_names: Sequence[str], patient_map: PatientMap, source: object) -> dict[str, str]:
    patient_by_case: dict[str, str] = {}
    for key, value in patient_map.items():
        members, patient = (value, key) if isinstance(value, tuple) else ((key,), str(value))
        for case_name in map(normalize_unicode, members):
            if patient_by_case.setdefault(case_name, patient) != patient:
                raise InputError(
                    f'{source} assigns {case_name} to two "patients", {patient_by_case[case_name]} and {patient}. '
                    "Remove one of the entries."
                )
    if any(case_name not in patient_by_case for case_name in case_names):  # an unknown name is then probably a typo
        check_known_names(patient_by_case, case_names, "patients", source)
    return patient_by_case


def _group_by_numbered_prefix(case_names: Sequence[str]) -> dict[str, str]:
    """Truncate names after their first number, then their second, until the prefixes repeat in small groups."""
    for number_count in range(1, _MAX_NUMBERS_IN_PREFIX + 1):
        regex = re.compile(rf"(?:\D*\d++){{{number_count}}}")
        prefix_by_case = {case_name: match[0] for case_name in case_names if (match := regex.match(case_name))}
        case_counts = Counter(prefix_by_case.values())
        max_case_count = max(case_counts.values(), default=1)
        if max_case_count == 1:
            break
        has_small_groups = len(case_counts) > 1 and max_case_count <= max(MAX_CASES_PER_PATIENT, len(case_counts))
        has_many_groups = len(case_counts) >= _MIN_LARGE_GROUP_COUNT and not any(map(_SITE_PREFIX.search, case_counts))
        has_scan_groups = len(case_counts) > 1 and all(map(_SCAN_PREFIX.search, case_counts))
        if has_small_groups or has_many_groups or has_scan_groups or all(map(_PATIENT_PREFIX.search, case_counts)):
            return prefix_by_case
    return {}
