import pytest
import torch

from autoseg.core.dataset import Structure
from autoseg.inference.model import Model
from autoseg.inference.model_record import ModelRecord
from autoseg.inference.quality.input_checks import TrainingStatistics
from autoseg.networks.unet import OutputLayout, UNet
from autoseg.planning.finetuning.weights import match_channels, match_structures, plan_head_rows, transfer_weights
from autoseg.schemas.preprocessing import ChannelConfig
from tests.support import make_model_config

IMAGES = dict(zip("ABCD", torch.randn(4, 1, 8, 8, 8, generator=torch.Generator().manual_seed(0)), strict=True))


def make_config(channel_names, groups, spatial_dims=3, **network_changes):
    """Channel and structure names are single characters; `groups` has one string per softmax group."""
    members = [(name, index) for index, group in enumerate(groups) for name in group]
    structures = [{"name": name, "value": value, "group": group} for value, (name, group) in enumerate(members, 1)]
    config = make_model_config(spatial_dims, structures, [{"name": name} for name in channel_names])
    return config.replace(network=config.network.replace(**network_changes))


def make_source_model(config):
    network = UNet.from_config(config, seed=3)
    network.head.weight.data *= 20
    return Model(ModelRecord(config=config, training_statistics=TrainingStatistics(channels={})), network)


def make_structures(*names):
    return [Structure(name=name, value=value) for value, name in enumerate(names, 1)]


def transfer_model(source, channel_names, groups, spatial_dims=3, **network_changes):
    _, indices = plan_head_rows(make_config(channel_names, groups).structures, source.record.config)
    config = make_config(channel_names, groups, spatial_dims, merged_output_indices=indices, **network_changes)
    return transfer_weights(source, config)


def predict_probabilities(model, missing_channels=()):
    config, layout = model.record.config, OutputLayout(model.record.config)
    images = [
        torch.zeros_like(IMAGES[channel.name]) if channel.name in missing_channels else IMAGES[channel.name]
        for channel in config.channels
    ]
    logits = model.network.fuse_batch_norm()(torch.stack(images, dim=1))[0]
    probabilities = torch.cat([group_logits.softmax(0) for group_logits in logits.split(layout.group_sizes)])
    return {name: probabilities[index] for name, index in layout.structure_channels.items()}


@pytest.mark.parametrize("spatial_dims", [2, 3])
@pytest.mark.parametrize("skip_connection", ["add", "concatenate"])
@pytest.mark.parametrize(("source_channels", "channels"), [("A", "DA"), ("ABC", "CDA"), ("AB", "B")])
def test_channels_are_transferred_by_name(spatial_dims, skip_connection, source_channels, channels):
    """New channels must have no effect, and dropped channels must act as missing."""
    source = make_source_model(make_config(source_channels, ["x"], spatial_dims, skip_connection=skip_connection))
    model = transfer_model(source, channels, ["x"], spatial_dims, skip_connection=skip_connection)
    expected = predict_probabilities(source, missing_channels=set(source_channels) - set(channels))
    torch.testing.assert_close(predict_probabilities(model), expected)


@pytest.mark.parametrize("groups", [["zx"], ["y"], ["u", "xy"], ["x", "z"], ["zyx", "u"]])
def test_transferred_structures_keep_probabilities_after_dropping_and_regrouping(groups):
    source = make_source_model(make_config("A", ["xyz", "uv"]))
    expected = predict_probabilities(source)
    first_transfer = transfer_model(source, "A", groups)
    second_transfer = transfer_model(first_transfer, "A", [groups[0][0]])
    for model in (first_transfer, second_transfer):
        for name, actual in predict_probabilities(model).items():
            torch.testing.assert_close(actual, expected[name])


def test_new_structures_start_with_low_probability():
    source = make_source_model(make_config("A", ["xy"]))
    probabilities = predict_probabilities(transfer_model(source, "A", ["mxn", "k"]))
    for name in "mnk":
        assert probabilities[name].min() > 0
        assert probabilities[name].max() <= 0.005
    torch.testing.assert_close(probabilities["x"], predict_probabilities(source)["x"], rtol=0.005, atol=0)


def test_structures_match_by_standard_name():
    expected = {"Spinalcord": "SpinalCord", "gtvp": "GTVp", "Mandible": "Bone_Mandible", "left parotid": "Parotid_L"}
    structures = make_structures(*expected, "PTV+5", "Eye_R")
    source_structures = make_structures(*expected.values(), "PTV-5", "Eye_L")
    assert match_structures(structures, source_structures) == expected


def test_ambiguous_structure_names_do_not_match():
    structures = make_structures("left parotid", "Parotid", "Gtv", "cord", "CORD")
    source_structures = make_structures("Parotid_L", "Parotid_R", "GTV", "gtv", "Cord")
    assert match_structures(structures, source_structures) == {"left parotid": "Parotid_L"}


def test_channels_match_by_modality_or_else_by_reference():
    ct, mr = ChannelConfig(name="CT", modality="ct"), ChannelConfig(name="T1")
    assert match_channels([mr.replace(name="T2"), ct.replace(name="planning CT")], [mr, ct]) == {"planning CT": "CT"}
    assert match_channels([mr], [ct]) == {"T1": "CT"}
