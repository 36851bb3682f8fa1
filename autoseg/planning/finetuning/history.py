"""What a fold's weights have been trained on, in all versions and source models, and which cases that leaks.

A history is a set of identifiers: image digests, and the case names and patient IDs of one task.
"""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Self

from autoseg.core.dataset import Dataset
from autoseg.core.errors import InputError
from autoseg.planning.fingerprint import Fingerprint
from autoseg.planning.splits import Folds
from autoseg.schemas.task import FoldRun, SourceModelInfo, TaskRecord, TrainingHistory
from autoseg.workspace.paths import FoldDirectory, TaskDirectory

History = frozenset[str]
# In a history: some of the training images are not recorded.
UNKNOWN_IMAGES = "unknown"
_LOCAL_PREFIXES = ("case:", "patient:")


@dataclass(frozen=True)
class CaseIndex:
    """The identifiers of each case of a task, and the first case of its patient."""

    identifiers: Mapping[str, History]
    patients: Mapping[str, str]

    @classmethod
    def from_fingerprint(
        cls, fingerprint: Fingerprint, patients: Mapping[str, str], patient_ids: Mapping[str, str]
    ) -> Self:
        patients_by_digest = defaultdict(set)
        for name, case in fingerprint.cases.items():
            for channel in case.channels.values():
                patients_by_digest[channel.digest].add(patients[name])
        identifiers = {}
        for name, case in fingerprint.cases.items():
            # An image that several patients have, such as an atlas, identifies none of them.
            digests = (channel.digest for channel in case.channels.values())
            identifiers[name] = frozenset(
                [digest for digest in digests if len(patients_by_digest[digest]) == 1]
                + [f"case:{name}", f"patient:{patient_ids.get(name, name)}"]
            )
        return cls(identifiers, patients)

    @classmethod
    def from_task(cls, task: TaskDirectory) -> Self:
        record = TaskRecord.load(task.record_path)
        return cls.from_fingerprint(Fingerprint.load(task.fingerprint_path), record.patients, record.patient_ids)

    def build_history(self, case_names: Iterable[str]) -> History:
        return frozenset().union(*(self.identifiers[name] for name in case_names))

    def find_seen_cases(self, history: History) -> set[str]:
        """Return all cases of each patient of whom `history` contains anything."""
        seen_patients = {self.patients[name] for name, values in self.identifiers.items() if values & history}
        return {name for name, patient in self.patients.items() if patient in seen_patients}

    def align_folds(self, folds: Folds, histories: Sequence[History]) -> Folds:
        """Move each case that some of `histories` contain to the index of one that does not, if there is any."""
        seen_cases = [self.find_seen_cases(history) for history in histories]
        index_by_case = {name: index for index, fold in enumerate(folds) for name in fold}
        for name in set().union(*seen_cases):
            unseen_indices = [index for index, names in enumerate(seen_cases) if name not in names]
            if unseen_indices and index_by_case.get(name) not in unseen_indices:
                index_by_case[name] = unseen_indices[0]
        return tuple(
            tuple(name for name in self.identifiers if index_by_case.get(name) == index)
            for index in range(max(len(folds), len(histories)))
        )


def get_patient_ids(dataset: Dataset) -> dict[str, str]:
    return {case.name: case.patient for case in dataset.cases if case.patient and case.patient != case.name}


def get_source_history(info: SourceModelInfo) -> History:
    return frozenset([UNKNOWN_IMAGES] if info.scan_digests is None else info.scan_digests)


def read_initial_history(task: TaskDirectory, weights_digest: str) -> History:
    return frozenset(TrainingHistory.load(task.get_warm_start_path(weights_digest).with_suffix(".json")).identifiers)


def read_fold_history(fold: FoldDirectory) -> History:
    """Raises InputError if the fold is not in its task directory."""
    task, run = TaskDirectory(fold.path.parent.parent), FoldRun.load(fold.run_path)
    record = TaskRecord.load(task.record_path)
    history = CaseIndex.from_task(task).build_history(run.training_cases.keys() & record.case_hashes.keys())
    if not run.training_cases.items() <= record.case_hashes.items():
        history |= {UNKNOWN_IMAGES}
    if run.warm_start:
        return history | read_initial_history(task, run.warm_start.weights_digest)
    if run.config.training.initial_weights_digest and record.options.source:
        return history | get_source_history(record.options.source)
    return history


def find_training_scan_digests(fold: FoldDirectory) -> list[str] | None:
    """Return the part of the fold's history that is valid in another task, or None if it is not recorded."""
    try:
        history = read_fold_history(fold)
    except InputError:
        return None
    return sorted(identifier for identifier in history if not identifier.startswith(_LOCAL_PREFIXES))
