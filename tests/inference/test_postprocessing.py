import numpy as np
import pytest

from autoseg.core.geometry import Geometry, Volume
from autoseg.core.segmentation import Crop, ProbabilityMaps, Segmentation
from autoseg.inference.postprocessing import Postprocessor
from autoseg.planning.rules.components import learn_component_priors
from autoseg.schemas.postprocessing import PostprocessingConfig
from tests.planning.fingerprints import make_fingerprint, make_structure
from tests.support import STORAGE_ORDERS, reorder_volume

GEOMETRY = Geometry.from_spacing((60, 60, 120), (4, 4, 4))
HEART, ESOPHAGUS = np.s_[20:40, 10:30, 20:40], np.s_[5:55, 35:38, 29:32]


def make_measured_structure(size, offset=(0, 0, 0), secondary_ml=0.0, touched_edges=()):
    structure = make_structure(size, offset)
    largest_ml = structure["volume_ml"] - secondary_ml
    components = {"count": 1 + bool(secondary_ml), "largest_ml": largest_ml}
    components |= dict.fromkeys(("smallest_ml", "median_ml"), secondary_ml or largest_ml)
    return structure | {"components": components, "touched_edges": touched_edges}


def learn_thorax_priors():
    structures = {
        "heart": make_measured_structure(80),
        "esophagus": make_measured_structure((200, 12, 12), (0, 66, 2)),
        "GTV": make_measured_structure(30),
        "LiverMets": make_measured_structure(30),
        "class_4": lambda seed: make_measured_structure(20, np.random.default_rng(seed).normal(0, 40, 3)),
        "class_5": lambda index: make_measured_structure(10 + 3 * index),
        "class_6": make_structure(30),
    }
    return learn_component_priors(make_fingerprint(structures))


def assert_unchanged(structure, mask):
    priors = learn_component_priors(make_fingerprint({"organ": structure}))
    assert "organ" in priors
    masks, _ = remove_components(Postprocessor(priors=priors), organ=mask)
    assert np.array_equal(masks["organ"], mask)


def make_mask(*bboxes):
    mask = np.zeros(GEOMETRY.shape, bool)
    for bbox in bboxes:
        mask[bbox] = True
    return mask


def remove_components(postprocessor, storage_order=STORAGE_ORDERS[0], **masks):
    volumes = {name: reorder_volume(Volume(mask, GEOMETRY), *storage_order) for name, mask in masks.items()}
    geometry = next(iter(volumes.values())).geometry
    segmentation = Segmentation(geometry, {name: Crop.from_array(volume.array) for name, volume in volumes.items()})
    filtered, removed_ml = postprocessor.remove_components(segmentation)
    return {name: filtered.to_label_map({name: 1}).to_anatomical().array > 0 for name in masks}, removed_ml


def test_priors_are_learned_only_for_anatomical_structures():
    assert learn_thorax_priors().keys() == {"heart", "esophagus"}


@pytest.mark.parametrize("storage_order", STORAGE_ORDERS[::11])
def test_distant_islands_are_removed_and_fragments_of_a_tube_are_kept(storage_order):
    fragments = np.s_[5:30, 35:38, 29:32], np.s_[38:50, 35:38, 29:32], np.s_[52:53, 35:38, 29:32]
    masks, removed_ml = remove_components(
        Postprocessor(priors=learn_thorax_priors()),
        storage_order,
        heart=make_mask(HEART, np.s_[0:2, 0:2, 0:2]),
        esophagus=make_mask(*fragments, np.s_[20:30, 35:38, 45:48]),
    )
    assert np.array_equal(masks["heart"], make_mask(HEART))
    assert np.array_equal(masks["esophagus"], make_mask(*fragments))
    assert removed_ml == pytest.approx({"heart": 8 * 0.064, "esophagus": 90 * 0.064})


def test_larger_look_alike_outside_the_relative_region_is_removed():
    masks, _ = remove_components(
        Postprocessor(priors={"esophagus": learn_thorax_priors()["esophagus"]}),
        heart=make_mask(HEART),
        esophagus=make_mask(ESOPHAGUS, np.s_[5:55, 35:39, 100:104]),
    )
    assert np.array_equal(masks["esophagus"], make_mask(ESOPHAGUS))


def test_second_lesion_is_kept():
    lesions = make_mask(np.s_[0:8, 0:8, 0:8], np.s_[50:52, 50:52, 100:102])
    masks, _ = remove_components(Postprocessor(priors=learn_thorax_priors()), GTV=lesions)
    assert np.array_equal(masks["GTV"], lesions)


@pytest.mark.parametrize("secondary_ml", [5, 0.1])
@pytest.mark.parametrize(
    ("name", "expected"), [("label_1", False), ("liver_spot", False), ("Trachea", True), ("Lungs", True)]
)
def test_second_component_in_one_label_identifies_lesions(name, expected, secondary_ml):
    structures = {name: lambda index: make_measured_structure(30, secondary_ml=0 if index else secondary_ml)}
    assert (name in learn_component_priors(make_fingerprint(structures))) == expected


def test_stray_voxel_in_one_label_is_noise():
    structures = {"label_1": lambda index: make_measured_structure(30, secondary_ml=0 if index else 0.002)}
    assert learn_component_priors(make_fingerprint(structures))["label_1"].is_connected


def test_parts_that_join_outside_a_cropped_scan_are_kept():
    descending, ascending = np.s_[10:60, 35:41, 29:35], np.s_[57:60, 15:21, 29:35]
    assert_unchanged(make_measured_structure((250, 110, 40)), make_mask(descending, ascending))


def test_fragments_beyond_the_training_field_of_view_are_kept():
    structure = make_measured_structure((80, 12, 12), touched_edges=("inferior", "superior"))
    assert_unchanged(structure, make_mask(np.s_[1:22, 35:38, 29:32], np.s_[28:45, 35:38, 29:32]))


@pytest.mark.parametrize("gap", [1, 8])
def test_fragments_of_a_tilted_tube_are_kept(gap):
    bboxes = [np.s_[z : z + 1, 35:38, z // 2 : z // 2 + 3] for z in range(5, 50) if not 28 <= z < 28 + gap]
    assert_unchanged(make_measured_structure((200, 40, 40)), make_mask(*bboxes))


def test_tilted_pair_of_organs_is_kept():
    structure = make_measured_structure((40, 40, 200), secondary_ml=70)
    assert_unchanged(structure, make_mask(np.s_[5:15, 5:15, 10:20], np.s_[22:31, 5:15, 45:55]))


def test_organ_is_not_replaced_by_an_island_near_a_false_anchor():
    masks, _ = remove_components(
        Postprocessor(priors={"esophagus": learn_thorax_priors()["esophagus"]}),
        heart=make_mask(np.s_[30, 20, 110]),
        esophagus=make_mask(ESOPHAGUS, np.s_[30, 36, 110]),
    )
    assert np.array_equal(masks["esophagus"], make_mask(ESOPHAGUS))


def test_min_component_volume_never_empties_a_mask():
    largest = np.s_[0:3, 0:3, 0:3]
    postprocessor = Postprocessor(PostprocessingConfig(min_component_ml={"GTV": 100}))
    masks, _ = remove_components(postprocessor, GTV=make_mask(largest, np.s_[9:11, 9:11, 9:11]))
    assert np.array_equal(masks["GTV"], make_mask(largest))


@pytest.mark.parametrize(("min_peak", "kept_count"), [(0.55, 3), (0.8, 2), (0.99, 1)])
def test_min_peak_probability_keeps_confident_components_whatever_their_size(min_peak, kept_count):
    bboxes = np.s_[1:2, 1:2, 1:2], np.s_[4:6, 4:6, 4:6], np.s_[8:12, 8:12, 8:12]
    probability = 0.6 * make_mask(*bboxes).astype(np.float32)
    probability[1, 1, 1], probability[5, 5, 5] = 0.95, 0.85
    postprocessor = Postprocessor(PostprocessingConfig(min_peak_probabilities={"GTV": min_peak}))
    filtered, _ = postprocessor.remove_components(
        Segmentation(GEOMETRY, {"GTV": Crop.from_array(probability > 0.5)}),
        [ProbabilityMaps(GEOMETRY, {"GTV": Crop.from_array(probability)})],
    )
    assert np.array_equal(filtered.to_label_map({"GTV": 1}).array > 0, make_mask(*bboxes[:kept_count]))


def test_threshold_moves_the_tie_with_the_background():
    maps = {name: Crop.from_array(np.full((1, 1, 1), value)) for name, value in (("a", 0.2), ("b", 0.2))}
    postprocessor = Postprocessor(PostprocessingConfig(thresholds={"a": 0.25}))
    scaled = postprocessor.apply_thresholds(ProbabilityMaps(GEOMETRY, maps), [["a", "b"]]).maps
    first, second = scaled["a"].array.item(), scaled["b"].array.item()
    assert first == pytest.approx(1 - first - second)
    assert first == pytest.approx(3 * second)
