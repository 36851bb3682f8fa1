import numpy as np
import pytest
import torch
from scipy import ndimage

from autoseg import InputError
from autoseg.core.geometry import Volume
from autoseg.core.segmentation import Crop, ProbabilityMaps
from autoseg.inference.ensemble import Ensemble, weight_by_coverage
from autoseg.inference.model import Model
from autoseg.inference.model_record import ModelRecord, merge_channels
from autoseg.inference.quality.input_checks import TrainingStatistics
from autoseg.networks.unet import UNet
from autoseg.preprocessing.resampling.segmentations import resample_mean_probability
from tests.support import make_geometry, make_model_config


def make_config_with_channels(*names, source_channels=("CT", "PET", "MR")):
    """A trailing question mark makes a channel optional."""
    channels = [{"name": name.rstrip("?"), "optional": name.endswith("?")} for name in names]
    return make_model_config(channels=channels).replace(source_channels=source_channels)


def make_constant_maps(geometry, probability):
    return ProbabilityMaps(geometry, {"a": Crop.from_array(np.full(geometry.shape, probability, np.float32))})


def test_channels_are_merged_in_dataset_order():
    channels = merge_channels([make_config_with_channels("PET", "MR?"), make_config_with_channels("CT", "PET?")])
    assert [(channel.name, channel.optional) for channel in channels] == [("CT", False), ("PET", False), ("MR", True)]


def test_different_source_channels_are_rejected():
    with pytest.raises(InputError, match="differ"):
        merge_channels([make_config_with_channels("CT"), make_config_with_channels("CT", source_channels=("MR", "CT"))])


@pytest.mark.parametrize(("keep_largest_component", "expected_count"), [(False, 2), (True, 1)])
def test_plan_can_enable_largest_component_postprocessing(keep_largest_component, expected_count):
    image = np.zeros((12, 12, 24), np.float32)
    image[2:9, 2:9, 2:9] = image[4:7, 4:7, 18:21] = 5
    config = make_model_config(patch_size=image.shape)
    config = config.replace(inference=config.inference.replace(keep_largest_component=keep_largest_component))
    network = UNet.from_config(config)
    network.head.register_forward_hook(lambda *_: torch.from_numpy(np.stack([5 - image, image]))[None])
    model = Model(ModelRecord(config=config, training_statistics=TrainingStatistics(channels={})), network)
    prediction = Ensemble([model], torch.device("cpu")).predict({"CT": Volume(image, make_geometry(image.shape))})
    assert ndimage.label(prediction.segmentation.masks["a"].array)[1] == expected_count


@pytest.mark.parametrize("degrees", [0, 20])
def test_member_contributes_only_within_its_field_of_view_without_border_gap(degrees):
    large = make_geometry((2, 330, 330))
    small = make_geometry((2, 250, 250), degrees=(0, 0, degrees), center=(0.2, 0.2, 0))
    members = weight_by_coverage([make_constant_maps(large, 0.9), make_constant_maps(small, 0.7)], large)
    mean_probability = resample_mean_probability(members, "a", large)
    assert np.unique((100 * mean_probability).round()).tolist() == [80, 90]
    assert (mean_probability < 0.85).sum() == pytest.approx(2 * 250**2, rel=0.001)
