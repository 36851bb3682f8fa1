import warnings

import matplotlib
import numpy as np
import pytest

from autoseg.core.geometry import Geometry, Volume
from autoseg.core.segmentation import Crop, Segmentation
from autoseg.schemas.preprocessing import ChannelConfig
from autoseg.visualization.overlays import draw_overlay, encode_figure
from autoseg.visualization.slices import select_slice_views
from autoseg.visualization.style import OVERLAY_COLORS
from tests.support import STORAGE_ORDERS, get_world_coordinates, make_geometry

LEFT_ANTERIOR_SUPERIOR = np.array([22.0, -14.0, 18.0])
EDGE_POSITIONS = [(0.02, 0.5), (0.98, 0.5), (0.5, 0.98), (0.5, 0.02)]


def make_sphere(geometry, center=LEFT_ANTERIOR_SUPERIOR, radius=14):
    return np.linalg.norm(get_world_coordinates(geometry) - center, axis=-1) < radius


def make_segmentation(geometry, **arrays):
    return Segmentation(geometry, {name: Crop.from_array(array) for name, array in arrays.items()})


def render_panels(figure):
    figure.canvas.draw()
    pixels = np.asarray(figure.canvas.buffer_rgba())[..., :3] / 255
    for axes in figure.axes:
        left, bottom, right, top = axes.get_window_extent().extents.round().astype(int)
        yield axes, pixels[len(pixels) - top : len(pixels) - bottom, left:right]


def get_texts(figure):
    return [text.get_text() for container in (figure, *figure.axes) for text in container.texts]


@pytest.mark.parametrize(
    ("degrees", "shear", "order"), [((0, 0, 0), 0, 0), ((0, 0, 0), 0, 29), ((8, -10, 12), 0, 43), ((0, 0, 0), 0.3, 14)]
)
def test_sphere_is_drawn_with_correct_orientation_and_aspect_ratio(degrees, shear, order):
    geometry = make_geometry((34, 72, 66), (3, 1, 1.5), degrees, shear=shear).reorder_axes(*STORAGE_ORDERS[order])
    other_geometry = make_geometry((50, 50, 50), (2, 2, 2)).reorder_axes(*STORAGE_ORDERS[7])
    images = {
        "native": Volume(make_sphere(geometry) * 1.0, geometry),
        "other": Volume(make_sphere(other_geometry) * 1.0, other_geometry),
    }
    figure = draw_overlay(images, make_segmentation(geometry, a=make_sphere(geometry)))
    expected = [("RLAP", (-1, 1)), ("RLSI", (-1, 1)), ("APSI", (-1, -1))] * 2
    for (axes, pixels), (letters, signs) in zip(render_panels(figure), expected, strict=True):
        texts_by_position = {text.get_position(): text.get_text() for text in axes.texts}
        assert "".join(texts_by_position[position] for position in EDGE_POSITIONS) == letters
        pixels_per_mm = len(pixels) / np.ptp(axes.get_xlim())
        contour = np.argwhere(pixels[..., 0] - pixels[..., 2] > 0.4)  # orange
        assert tuple(np.sign(contour.mean(axis=0) - len(pixels) / 2)) == signs
        foreground = np.argwhere(pixels[25:-35, 20:-20, 0] > 0.5) + np.array([25, 20])
        semi_axes_mm = 2 * np.sqrt(np.linalg.eigvalsh(np.cov(foreground.T))) / pixels_per_mm
        assert semi_axes_mm == pytest.approx([14, 14], abs=1)
        tolerance_mm = 1 if axes in figure.axes[:3] else 3  # on another grid, the sphere may extend one slice further
        for reduction in (np.min, np.max):
            expected_bounds = pytest.approx(reduction(contour, axis=0), abs=tolerance_mm * pixels_per_mm)
            assert reduction(foreground, axis=0) == expected_bounds


def test_views_are_invariant_to_storage_order():
    def describe_views(order):
        geometry = make_geometry((12, 20, 16), (8, 4, 5)).reorder_axes(*order)
        mask = Crop.from_array(make_sphere(geometry))
        for view in select_slice_views(geometry, [mask], [mask]):
            rows, columns = np.nonzero(view.extract_mask(mask))
            centroid = view.display_affine @ [columns.mean(), rows.mean(), 1]
            yield centroid.round(6).tolist(), view.count_pixels(mask), view.orientation_labels

    expected = list(describe_views(STORAGE_ORDERS[0]))
    for order in STORAGE_ORDERS[1:]:
        assert list(describe_views(order)) == expected


def test_oblique_scan_has_two_letter_orientation_labels():
    axial_view = select_slice_views(make_geometry((9, 9, 9), degrees=(0, 0, 35)), [], [])[0]
    assert axial_view.orientation_labels == {"left": "RA", "right": "LP", "top": "AL", "bottom": "PR"}


@pytest.mark.parametrize(("error_structure", "shows_false_positive"), [(None, False), ("a", True)])
def test_error_structure_selects_slices_through_error(error_structure, shows_false_positive):
    geometry = make_geometry((40, 40, 40), (2.5, 2.5, 2.5))
    reference, false_positive = make_sphere(geometry, np.zeros(3), 12), make_sphere(geometry, np.full(3, 30.0), 8)
    figure = draw_overlay(
        {"x": Volume(false_positive * 1.0, geometry)},
        make_segmentation(geometry, a=reference | false_positive),
        make_segmentation(geometry, a=reference),
        error_structure=error_structure,
    )
    assert [axes.images[0].get_array().any() for axes in figure.axes] == [shows_false_positive] * 3


@pytest.mark.parametrize("offset", [0, 1000])
def test_ct_gets_soft_tissue_window_at_any_intensity_offset(offset):
    geometry = make_geometry((20, 20, 20), (5, 5, 5))
    sphere = make_sphere(geometry)
    images = {"CT": Volume(np.where(sphere, 40, -1000) + offset, geometry)}
    channels = [ChannelConfig(name="CT", modality="ct")]
    figure = draw_overlay(images, make_segmentation(geometry, a=sphere), channels=channels)
    assert f"CT, {offset - 160} to {offset + 240}" in get_texts(figure)


def test_rgb_image_is_one_color_panel_without_orientation_labels():
    geometry = Geometry.from_spacing((1, 40, 60))
    top_left = np.zeros(geometry.shape)
    top_left[0, :15, :20] = 1
    images = {name: Volume(top_left * (name == "G"), geometry) for name in "RGB"}
    figure = draw_overlay(images, make_segmentation(geometry, a=np.zeros(geometry.shape, bool)))
    ((_, pixels),) = render_panels(figure)
    green_pixels = np.argwhere(pixels[..., 1] > pixels[..., ::2].max(axis=-1) + 0.3)
    height, width = np.ptp(green_pixels, axis=0)
    assert (green_pixels.max(axis=0) < len(pixels) / 2).all()
    assert width > height
    assert not any(get_texts(figure))


def test_neighboring_structures_get_different_palette_colors():
    geometry = Geometry.from_spacing((1, 60, 60), (2, 2, 2))
    labels = np.kron(np.arange(100).reshape(1, 10, 10), np.ones((6, 6), int))
    figure = draw_overlay({}, make_segmentation(geometry, **{f"s{value}": labels == value for value in range(100)}))
    colors = np.array([matplotlib.colors.to_hex(contour.get_edgecolor()[0]) for contour in figure.axes[0].collections])
    assert set(colors) == {color.lower() for color in OVERLAY_COLORS}
    colors = colors.reshape(10, 10)
    assert (colors[1:] != colors[:-1]).all()
    assert (colors[:, 1:] != colors[:, :-1]).all()
    assert {"1 s0", "30 s29", "70 smaller structures"} <= set(get_texts(figure))


def test_names_are_rendered_as_literal_text():
    geometry = make_geometry((8, 8, 8), (12, 12, 12))
    segmentation = make_segmentation(geometry, **dict.fromkeys([r"$\nonsense{$", "肝\n"], make_sphere(geometry)))
    with warnings.catch_warnings(action="error"):
        figure = draw_overlay({}, segmentation, title=r"$\frac$")
        assert encode_figure(figure).startswith(b"\x89PNG")
    assert {r"$\nonsense{$", r"\u809d\n", r"$\frac$"} <= set(get_texts(figure))
