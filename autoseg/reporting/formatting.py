"""Display units and number formats of the report."""

from dataclasses import dataclass

from autoseg.core.formatting import MISSING_VALUE, format_number
from autoseg.planning.fingerprint import Fingerprint


@dataclass(frozen=True)
class DisplayUnits:
    length: str
    volume: str
    volume_quantity: str
    per_ml: float  # display units of volume per ml

    def format_volume(self, volume_ml: float) -> str:
        return f"{format_number(volume_ml * self.per_ml)} {self.volume}"

    def to_dict(self) -> dict[str, str | float]:
        """Return the `units` object of `autoseg compare --json`."""
        return {
            "length": self.length,
            "volume": self.volume,
            "volume_word": self.volume_quantity,
            "per_ml": self.per_ml,
        }


PHYSICAL_UNITS = DisplayUnits("mm", "ml", "volume", 1.0)
# Raster images are loaded with a spacing of 1 mm, which is not a measured value.
PIXEL_UNITS = DisplayUnits("px", "px", "area", 1000.0)


def select_display_units(fingerprint: Fingerprint) -> DisplayUnits:
    return PIXEL_UNITS if fingerprint.is_2d and (fingerprint.spacings == 1).all() else PHYSICAL_UNITS


def format_percent(fraction: float | None) -> str:
    return MISSING_VALUE if fraction is None else f"{100 * fraction:.1f}"
