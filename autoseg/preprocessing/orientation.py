"""Axis codes such as "RAS": the directions in which the axes of a file point, fastest axis first, as in nibabel."""

from autoseg.core.errors import InputError
from autoseg.core.geometry import Geometry

# For each anatomical axis: its own direction, then the opposite one.
_DIRECTION_CODES = "SIPALR"


def parse_orientation(text: str) -> str:
    codes = text.upper()
    if sorted(_DIRECTION_CODES.find(code) // 2 for code in codes) != [0, 1, 2]:
        raise InputError(
            f"orientation must have one letter each of R/L, A/P and S/I, such as RAS or LPS, got {text!r}. "
            "`nibabel.aff2axcodes` returns them for a training file."
        )
    return codes


def reorient_geometry(geometry: Geometry, orientation: str) -> Geometry:
    """Return the same voxels in the axis order of a file with these axis codes."""
    indices = [_DIRECTION_CODES.index(code) for code in reversed(orientation)]
    return geometry.to_anatomical().reorder_axes(
        [index // 2 for index in indices], [bool(index % 2) for index in indices]
    )
