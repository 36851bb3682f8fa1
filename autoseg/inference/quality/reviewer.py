"""Quality estimation without a reference segmentation, from the statistics stored in the model files."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence

from autoseg.core.segmentation import Segmentation
from autoseg.inference.ensemble import EnsemblePrediction
from autoseg.inference.model_record import ModelRecord, merge_channels
from autoseg.inference.quality.calibration import (
    CalibrationSample,
    VolumeStatistics,
    fit_calibrations,
)
from autoseg.inference.quality.input_checks import (
    ChannelError,
    ChannelStatistics,
    ImageSummary,
    find_geometry_warning,
    find_intensity_warning,
)
from autoseg.inference.quality.uncertainty import compute_quality_features
from autoseg.preprocessing.preprocessor import find_structures_at_crop_edge
from autoseg.schemas.preprocessing import ChannelConfig
from autoseg.schemas.review import Review, StructureReview

# A structure that occurs in at least this fraction of the training cases is expected in every case.
_MIN_PRESENCE_FRACTION = 0.9
# A volume is flagged if it is outside the training range by more than this factor.
_VOLUME_TOLERANCE_FACTOR = 1.5
# A removed component is flagged from this fraction of the result's volume, or of the smallest training label's.
_MIN_REMOVED_FRACTION = 0.25


class Reviewer:
    """Reviews `structure_names` (default: all) with the pooled statistics of all `records`."""

    def __init__(self, records: Sequence[ModelRecord], structure_names: Sequence[str] | None = None) -> None:
        self._records = records
        self._channels = merge_channels([record.config for record in records])
        model_names = [structure.name for structure in records[0].config.structures]
        self._structure_names = structure_names or model_names
        self._volume_statistics = {}
        samples: defaultdict[str, list[CalibrationSample]] = defaultdict(list)
        for name in model_names:
            for record in records:
                samples[name] += record.calibration_samples.get(name, ())
            if folds := [record.volume_statistics[name] for record in records if name in record.volume_statistics]:
                self._volume_statistics[name] = VolumeStatistics.from_folds(folds)
        self._calibrations = fit_calibrations(samples, self._volume_statistics)
        first_pairs, *other_pairs = (record.training_statistics.brighter_foreground_pairs for record in records)
        self.brighter_foreground_pairs = sorted(set(first_pairs).intersection(*other_pairs))

    def is_undersized(self, segmentation: Segmentation, name: str) -> bool:
        """Whether the mask is clearly smaller than every training label. The model must have volume statistics."""
        volume_ml = segmentation.masks[name].voxel_count * segmentation.geometry.voxel_ml
        return volume_ml * _VOLUME_TOLERANCE_FACTOR < self._volume_statistics[name].deciles_ml[0]

    def find_missed_structures(self, segmentation: Segmentation) -> list[str]:
        """Return the undersized structures that most training cases contain or, if no other was found, all of them."""
        known_names = [name for name in self._structure_names if name in self._volume_statistics]
        names = [name for name in known_names if self.is_undersized(segmentation, name)]
        if names == known_names:
            return names
        return [name for name in names if self._volume_statistics[name].presence_fraction >= 0.5]

    def review_prediction(
        self,
        prediction: EnsemblePrediction,
        summaries: Mapping[str, ImageSummary],
        input_errors: Sequence[ChannelError] = (),
        swap_flag: str | None = None,
        orientation_flags: Sequence[str] = (),
    ) -> Review:
        """`input_errors` are the errors that the caller overrode with `force`."""
        grids = {record.config.grid for record in self._records}
        cropped_names = {name for grid in grids for name in find_structures_at_crop_edge(prediction.segmentation, grid)}
        distribution_flags = [f"forced: {error.channel} {error.message}" for error in input_errors]
        geometry_flags = []
        if not input_errors:
            distribution_flags = [*filter(None, [swap_flag]), *self._find_warnings(summaries, find_intensity_warning)]
            geometry_flags = list(self._find_warnings(summaries, find_geometry_warning))
        return Review(
            structures={
                name: self._review_structure(prediction, name, name in cropped_names, not distribution_flags)
                for name in self._structure_names
            },
            flags=[*distribution_flags, *geometry_flags, *orientation_flags],
            is_out_of_distribution=bool(distribution_flags),
        )

    def _review_structure(
        self, prediction: EnsemblePrediction, name: str, is_cropped: bool, is_in_distribution: bool
    ) -> StructureReview:
        statistics, calibration = self._volume_statistics.get(name), self._calibrations.get(name)
        geometry, masks = prediction.segmentation.geometry, prediction.segmentation.masks
        volume_ml = masks[name].voxel_count * geometry.voxel_ml
        confidence = expected_dice = None
        flags = ["cut off: it reaches the edge of the plan's crop"] if is_cropped else []
        if volume_ml:
            features = compute_quality_features(prediction, name)
            confidence = round(1 - features.uncertainty - features.ensemble_disagreement, 3)
            if calibration and is_in_distribution:
                expected_dice = round(calibration.estimate_dice(features), 3)
            if statistics:
                edges = geometry.find_touched_edges(masks[name].bbox)
                flags += filter(
                    None, (_find_edge_flag(edges, volume_ml, statistics), _find_volume_flag(volume_ml, statistics))
                )
            removed_ml = prediction.removed_component_ml.get(name, 0)
            smallest_label_ml = statistics.deciles_ml[0] if statistics else volume_ml
            if removed_ml >= _MIN_REMOVED_FRACTION * min(volume_ml, smallest_label_ml):
                flags.append(f"filtered: post-processing removed a component of {removed_ml:.3g} ml")
        elif statistics is None:
            # An imported model has no statistics, and may have many structures outside a given field of view.
            if self._volume_statistics or not any(masks[other].voxel_count for other in self._structure_names):
                flags.append("missing")
        elif statistics.presence_fraction >= _MIN_PRESENCE_FRACTION:
            expected_dice = 0.0 if calibration else None
            flags.append(f"missing: {statistics.presence_fraction:.0%} of the training cases contain it")
        return StructureReview(
            volume_ml=float(f"{volume_ml:.6g}"),
            confidence=confidence,
            expected_dice=expected_dice,
            usual_dice=round(calibration.mean_dice, 3) if calibration else None,
            flags=flags,
        )

    def _find_warnings(
        self,
        summaries: Mapping[str, ImageSummary],
        find_warning: Callable[[ImageSummary, ChannelConfig, ChannelStatistics], str | None],
    ) -> Iterator[str]:
        """A channel passes if it matches the training statistics of any fold."""
        for channel in self._channels:
            if channel.name not in summaries:
                continue
            folds = (record.training_statistics.channels.get(channel.name) for record in self._records)
            warnings = [find_warning(summaries[channel.name], channel, fold) for fold in folds if fold]
            if warnings and all(warnings):
                yield f"unusual: {channel.name} {warnings[0]}"


def _find_edge_flag(edges: Sequence[str], volume_ml: float, statistics: VolumeStatistics) -> str | None:
    if statistics.touched_edges is None:
        return None
    if new_edges := " and ".join(edge for edge in edges if edge not in statistics.touched_edges):
        return f"cut off: its {volume_ml:.3g} ml reach the {new_edges} edge of the scan, which no training label does"
    return None


def _find_volume_flag(volume_ml: float, statistics: VolumeStatistics) -> str | None:
    min_ml, max_ml = statistics.deciles_ml[0], statistics.deciles_ml[-1]
    if min_ml / _VOLUME_TOLERANCE_FACTOR <= volume_ml <= max_ml * _VOLUME_TOLERANCE_FACTOR:
        return None
    return f"{'small' if volume_ml < min_ml else 'large'}: the training range is {min_ml:.4g} to {max_ml:.4g} ml"
