"""The colorblind-safe Okabe-Ito palette, and the rendering of user-defined names in raster figures."""

from typing import Any

from matplotlib.font_manager import findfont, get_font

ORANGE, SKY_BLUE, GREEN, YELLOW = "#E69F00", "#56B4E9", "#009E73", "#F0E442"
BLUE, VERMILION, PURPLE = "#0072B2", "#D55E00", "#CC79A7"

CHART_COLORS = (BLUE, ORANGE, GREEN, PURPLE, SKY_BLUE, VERMILION, "#000000")
OVERLAY_COLORS = (ORANGE, SKY_BLUE, YELLOW, PURPLE, GREEN, VERMILION, BLUE)

_FONT_FAMILY = "DejaVu Sans"  # bundled with matplotlib
LITERAL_TEXT_STYLE: dict[str, Any] = {"family": _FONT_FAMILY, "parse_math": False, "usetex": False}


def sanitize_label(text: str, max_length: int) -> str:
    """Escape characters without a glyph, so that different names never look the same, and elide the middle."""
    get_glyph_index = get_font(findfont(_FONT_FAMILY)).get_char_index
    text = "".join(char if char.isprintable() and get_glyph_index(ord(char)) else ascii(char)[1:-1] for char in text)
    return text if len(text) <= max_length else f"{text[: max_length // 2]}…{text[1 - max_length // 2 :]}"
