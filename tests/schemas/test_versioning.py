import pytest
from pydantic import create_model

from autoseg.core.errors import InputError
from autoseg.core.files import write_json
from autoseg.schemas.plan import Plan
from autoseg.schemas.preprocessing import GridConfig
from autoseg.schemas.training import AugmentationConfig
from autoseg.schemas.versioning import VersionedSchema, compute_config_hash
from tests.support import make_model_config


class Note(VersionedSchema):
    FORMAT = "note"

    text: str
    sizes: tuple[float, ...] = ()


def test_document_round_trips_through_file(tmp_path):
    note = Note(text="Zoë [\n1, 2]", sizes=(1e-9, -2.5, 3))
    note.save(tmp_path / "note.json")
    assert Note.load(tmp_path / "note.json") == note


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"version": 2}, "note version 2.*up to version 1.*Upgrade"),
        ({"version": 0}, 'Correct "version"'),
        ({"version": None}, 'Correct "version"'),
        ({"format": "plan"}, "not in the format"),
        ({"txet": ""}, "txet"),
    ],
)
def test_unknown_version_format_or_key_is_rejected(tmp_path, change, message):
    write_json(tmp_path / "note.json", Note(text="").to_json() | change)
    with pytest.raises(InputError, match=rf"note\.json.*{message}"):
        Note.load(tmp_path / "note.json")


def test_added_field_changes_config_hash_only_if_not_default():
    extended_class = create_model("GridConfig", __base__=GridConfig, interpolation_order=(int, 1))
    expected_hash = compute_config_hash(GridConfig(spacing=(1, 2, 3)))
    assert compute_config_hash(extended_class(spacing=(1, 2, 3))) == expected_hash
    assert compute_config_hash(extended_class(spacing=(1, 2, 3), interpolation_order=3)) != expected_hash


@pytest.mark.parametrize("change", [{"body_probability": 0.5}, {"augmentation": AugmentationConfig(max_gamma=2)}])
def test_version_2_fields_change_config_hash(change):
    assert compute_config_hash(make_model_config(**change)) != compute_config_hash(make_model_config())


def test_every_plan_field_has_description():
    schema = Plan.model_json_schema()
    undescribed_fields = [
        f"{definition['title']}.{name}"
        for definition in (schema, *schema["$defs"].values())
        for name, field in definition["properties"].items()
        if not field.get("description")
    ]
    assert undescribed_fields == []
