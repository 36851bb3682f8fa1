"""Recognizing numbered 2D images, such as anna_000 and anna_001, as consecutive slices of one scan.

The names cannot decide it, since benign_000 and benign_001 are two patients. The pixels can: of three consecutive
slices, the first and the last differ most. Of three unrelated images, they do so with probability 1/3.
"""

import itertools
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np

from autoseg.core.errors import InputError
from autoseg.io.images import read_geometry, read_image

_MAX_TRIPLE_COUNT = 30  # bounds the reading, which every command on the dataset repeats
_MAX_SAMPLES_PER_AXIS = 128
# Consecutive pairs of one patient's images, such as two eyes, give 1/2.
_MIN_ORDERED_FRACTION = 2 / 3
_SIGNIFICANCE_LEVEL = 0.001


def is_slice_series(path_groups: Iterable[Sequence[Path]]) -> bool:
    """Whether the images of each group, in order, are 2D and change gradually."""
    triples = [triple for paths in path_groups for triple in itertools.batched(paths, 3, strict=False)]
    triples = [triple for triple in triples if len(triple) == 3]
    count = min(len(triples), _MAX_TRIPLE_COUNT)
    ordered_count = sum(_is_ordered(triples[index * len(triples) // count]) for index in range(count))
    if ordered_count <= _MIN_ORDERED_FRACTION * count:
        return False
    from scipy.stats import binomtest

    return bool(binomtest(ordered_count, count, 1 / 3, alternative="greater").pvalue < _SIGNIFICANCE_LEVEL)


def _is_ordered(paths: Sequence[Path]) -> bool:
    with suppress(InputError):  # reading the case reports it
        shape, *other_shapes = {read_geometry(path).shape for path in paths}
        if not other_shapes and min(shape) == 1:
            strides = [slice(None, None, -(-size // _MAX_SAMPLES_PER_AXIS)) for size in shape]
            # Correlation ignores a normalization of each slice.
            with np.errstate(all="ignore"):
                similarity = np.corrcoef([read_image(path)[0][0][*strides].ravel() for path in paths])
            return bool(similarity[0, 2] < min(similarity[0, 1], similarity[1, 2]))
    return False
