"""Runs one model of a `ModelSet` on one case: input checks, inference and review."""

import itertools
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from functools import cached_property, partial

import torch

from autoseg.core.errors import InputError
from autoseg.core.geometry import Volume
from autoseg.core.names import parse_laterality
from autoseg.core.segmentation import Segmentation
from autoseg.inference.ensemble import Ensemble, EnsemblePrediction, group_by_config
from autoseg.inference.model import Model
from autoseg.inference.model_set import SetMember
from autoseg.inference.quality.input_checks import ChannelError, ImageSummary
from autoseg.inference.quality.reviewer import Reviewer
from autoseg.inference.quality.swap_checks import find_swap_flag
from autoseg.inference.quality.uncertainty import compute_disagreement_map
from autoseg.preprocessing.registration.cache import get_registration_failures
from autoseg.preprocessing.registration.transform import Registrations
from autoseg.schemas.review import Review


class MemberRunner:
    """Its methods take mappings by the channel names of the set."""

    def __init__(self, member: SetMember, device: torch.device) -> None:
        self.member, self._device = member, device
        self.ensemble = self._create_ensemble(member.models)
        self._reviewer = Reviewer([model.record for model in member.models], member.structure_names)

    def predict(
        self,
        volumes: Mapping[str, Volume],
        sources: Mapping[str, object],
        unoriented_channels: Collection[str],
        force: bool,
    ) -> tuple[EnsemblePrediction, Callable[[], Review]]:
        """Return the prediction, and a function that reviews it without another forward pass."""
        volumes, sources = self._select_channels(volumes), self._select_channels(sources)
        summaries = {name: ImageSummary.from_volume(volume) for name, volume in volumes.items()}
        errors = self.ensemble.find_input_errors(summaries)
        if not force:
            _raise_channel_errors(errors, sources)  # before registration, which is slow
        registrations = self.ensemble.register_channels(volumes)
        errors = errors or _find_registration_errors(registrations)
        if not force:
            _raise_channel_errors(errors, sources)
        prediction = self.ensemble.predict(volumes, registrations)
        swap_flag = None
        if not errors:
            swap_flag = find_swap_flag(self.ensemble, self._reviewer, volumes, summaries, prediction.segmentation)
        orientation_flags = list(self._find_orientation_flags(unoriented_channels))
        review = partial(self._reviewer.review_prediction, prediction, summaries, errors, swap_flag, orientation_flags)
        return prediction, review

    def compute_disagreement(
        self, volumes: Mapping[str, Volume], segmentation: Segmentation, registrations: Sequence[Registrations]
    ) -> Volume:
        """Run each fold again separately, so that requesting the map cannot change `segmentation`."""
        fold_segmentations = (
            ensemble.predict(self._select_channels(volumes), [group_registrations]).segmentation
            for group, group_registrations in zip(self._single_model_ensembles, registrations, strict=True)
            for ensemble in group
        )
        return compute_disagreement_map(segmentation, fold_segmentations)

    @cached_property
    def _single_model_ensembles(self) -> list[list[Ensemble]]:
        """Grouped like the inferers of the full ensemble, whose registrations they reuse."""
        return [[self._create_ensemble([model]) for model in group] for group in group_by_config(self.member.models)]

    def _create_ensemble(self, models: Sequence[Model]) -> Ensemble:
        return Ensemble(models, self._device, self.member.resolved_models.postprocessing, self.member.mirror_tta)

    def _select_channels[Value](self, values: Mapping[str, Value]) -> dict[str, Value]:
        names = self.member.set_channel_names
        return {name: values[set_name] for name, set_name in names.items() if set_name in values}

    def _find_orientation_flags(self, unoriented_channels: Collection[str]) -> Iterator[str]:
        if self.ensemble.is_orientation_unknown:
            yield (
                "unoriented: the model does not record its training orientation, so the stored voxel order was used; "
                "check left and right, or pass --orientation"
            )
        elif any(
            structure.contralateral or parse_laterality(structure.name)[0] for structure in self.member.structures
        ):
            for name in self._select_channels(dict.fromkeys(unoriented_channels)):
                yield f"unoriented: the header of {name} has no orientation, so left and right may be exchanged"


def _find_registration_errors(registrations: Sequence[Registrations]) -> list[ChannelError]:
    failures = itertools.chain.from_iterable(map(get_registration_failures, registrations))
    return [ChannelError(channel, message) for channel, message in dict.fromkeys(failures)]


def _raise_channel_errors(errors: Sequence[ChannelError], sources: Mapping[str, object]) -> None:
    if not errors:
        return
    sentences = []
    for error in errors:
        sentences.append(f"{sources[error.channel]} (channel {error.channel}) {error.message}.")
        if error.remedy:
            sentences.append(f"{error.remedy}.")
    raise InputError(f"{' '.join(sentences)} If the input is correct, pass --force.")
