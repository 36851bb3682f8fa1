import gzip
import json
import shutil

import numpy as np
import pytest
from typer.testing import CliRunner

from autoseg.api.import_dicom import import_dicom
from autoseg.cli.app import app
from autoseg.core.errors import InputError
from autoseg.io.datasets.discovery import find_dataset
from autoseg.io.dicom import dataset_writer
from autoseg.io.images import read_volume
from tests.io.dicom.builders import TILTED, SyntheticSeries, make_translation
from tests.io.dicom.helpers import (
    FIRST_CASE,
    SECOND_CASE,
    edit_aliases,
    read_files,
    read_voxel_counts,
    sample_at_points,
    write_contoured_series,
)
from tests.io.samples import create_empty_files


@pytest.fixture
def tree(tmp_path):
    write_contoured_series(
        tmp_path / "tree" / "b", "ID-200", "Lt Parotid", "cord", "GTV_Acrylic_ID-200", empty=["Spare"]
    )
    SyntheticSeries("PT", patient="ID-200", spacing=(2, 2), size=(6, 7)).write(
        tmp_path / "tree" / "b", RescaleSlope=0.01
    )
    write_contoured_series(tmp_path / "tree" / "c", "ID-300", "parotid left", empty=["GTV"])
    return tmp_path / "tree"


@pytest.fixture
def dataset(tmp_path):
    return tmp_path / "data"


def read_decompressed_files(directory):
    return {
        path: gzip.decompress(data) if path.suffix == ".gz" else data for path, data in read_files(directory).items()
    }


def get_file_versions(directory):
    return {path: (path.stat().st_ino, path.stat().st_mtime_ns) for path in directory.rglob("*.nii.gz")}


def test_import_records_negative_and_unannotated_structures(tree, dataset, capsys):
    SyntheticSeries(patient="ID-400").write(tree / "d")
    before = read_files(tree)
    result = import_dicom(tree, dataset)
    assert not result.failures
    assert read_voxel_counts(dataset) == {
        FIRST_CASE: {"GTV": 24, "Parotid_L": 24, "SpinalCord": 24},
        SECOND_CASE: {"GTV": 0, "Parotid_L": 24},
    }
    imported_dataset = find_dataset(dataset)
    assert [(channel.name, channel.optional) for channel in imported_dataset.channels] == [("CT", False), ("PET", True)]
    assert imported_dataset.cases[1].unannotated == ("SpinalCord",)
    pet = read_volume(imported_dataset.cases[0].images["PET"].path)
    np.testing.assert_allclose(pet.array, SyntheticSeries(size=(6, 7)).pixels / 100, rtol=1e-6)
    lines = {line.split()[0]: " ".join(line.split()) for line in result.table().splitlines() if line}
    assert lines["ID-300"] == f"ID-300 {SECOND_CASE} series ? (3) - 2 SpinalCord"
    assert lines["ID-400"].endswith("no structure set")
    assert "Spare" not in lines
    assert read_files(tree) == before
    assert not capsys.readouterr().out


def test_json_output_fields_are_stable(tree, dataset):
    SyntheticSeries(patient="ID-400").write(tree / "d")
    create_empty_files(tree, "e/empty.dcm")
    result = CliRunner().invoke(app, ["import", str(tree), str(dataset), "--json"])
    assert result.exit_code == 1
    output = json.loads(result.stdout)
    (failure,) = output["failures"]
    assert failure.startswith(f"{tree / 'e' / 'empty.dcm'} is truncated")
    assert output == {
        "dataset": str(dataset),
        "aliases": f"{dataset}.aliases.json",
        "key": f"{dataset}.key.json",
        "channels": ["CT", "PET"],
        "structures": ["GTV", "Parotid_L", "SpinalCord"],
        "rows": [
            {
                "patient_id": "ID-200",
                "case": FIRST_CASE,
                "series": {"CT": "series ? (3)", "PET": "series ? (6)"},
                "voxels": {"Parotid_L": 24, "SpinalCord": 24, "GTV": 24},
                "note": "",
                "failure": None,
            },
            {
                "patient_id": "ID-300",
                "case": SECOND_CASE,
                "series": {"CT": "series ? (3)"},
                "voxels": {"Parotid_L": 24, "GTV": 0},
                "note": "",
                "failure": None,
            },
            {
                "patient_id": "ID-400",
                "case": None,
                "series": {"CT": "series ? (6)"},
                "voxels": {},
                "note": "no structure set",
                "failure": None,
            },
        ],
        "failures": [failure],
    }


def test_stored_keys_match_format_version_1(tree, dataset):
    result = import_dicom(tree, dataset)
    state = json.loads((dataset / ".import.json").read_text())
    assert list(state)[:4] == ["format", "version", "made_from", "voxels"]
    assert (state["format"], state["version"]) == ("autoseg import", 1)
    key = json.loads(result.key.read_text())
    assert (key["format"], key["version"]) == ("autoseg import key", 1)
    assert list(key["patients"]["patient001"]) == ["patient_id", "cases"]


def test_only_key_file_identifies_patients(tree, dataset):
    result = import_dicom(tree, dataset)
    dataset_bytes = b"".join(bytes(path) + data for path, data in read_decompressed_files(dataset).items()).lower()
    for text in (b"id-200", b"id_200", b"phantom", b"acrylic", b"19000102", b"1.2.3", b"1.2.826"):
        assert text not in dataset_bytes
    assert json.loads(result.key.read_text())["patients"]["patient001"]["patient_id"] == "ID-200"


def test_patient_id_that_is_an_organ_name_is_not_removed(tmp_path, dataset):
    write_contoured_series(tmp_path / "tree", "Lung", "Lt Lung")
    assert import_dicom(tmp_path / "tree", dataset).structures == ("Lung_L",)


def test_prediction_in_root_directory_is_not_imported(tmp_path, dataset):
    synthetic_series = write_contoured_series(tmp_path / "tree", "ID-200", "GTV")
    synthetic_series.write_rtstruct(
        tmp_path / "tree" / "ID-200.dcm", {"Parotid_L": [synthetic_series.make_rectangle(1)]}, Manufacturer="autoseg"
    )
    import_dicom(tmp_path / "tree", dataset)
    assert read_voxel_counts(dataset) == {FIRST_CASE: {"GTV": 24}}


def test_cases_use_channels_in_their_frame_of_reference(tmp_path, dataset):
    tree, ct_series = tmp_path / "tree", []
    for frame, directory in (("1.2.3", "CT"), ("1.2.4", "later")):
        ct_series.append(write_contoured_series(tree / directory, "P1", "GTV", frame=frame))
        SyntheticSeries("PT", frame=frame).write(tree, SeriesDescription=frame)
    ct_series[0].write_registration(tree / "reg", ct_series[1], make_translation(1, 0, 0))
    assert [row.series["PET"] for row in import_dicom(tree, dataset).rows] == ["1.2.3 (6)", "1.2.4 (6)"]


def test_cases_are_grouped_by_patient_and_pseudonyms_are_stable(tree, dataset):
    import_dicom(tree, dataset)
    before = get_file_versions(dataset)
    write_contoured_series(tree / "a", "ID-100", "Cord")
    write_contoured_series(tree / "a2", "ID-300", "Cord", frame="1.2.9")
    import_dicom(tree, dataset)
    assert before.items() < get_file_versions(dataset).items()
    assert {case.name: case.patient for case in find_dataset(dataset).cases} == {
        FIRST_CASE: "patient001",
        SECOND_CASE: "patient002",
        "patient002_scan2": "patient002",
        "patient003_scan1": "patient003",
    }


def test_reimport_after_alias_edit_equals_fresh_import(tree, dataset, tmp_path):
    result = import_dicom(tree, dataset)
    images = get_file_versions(dataset / "imagesTr")
    edit_aliases(result, {"cord": None, "Lt Parotid": "Gland/L", "parotid left": "Gland/L"})
    write_contoured_series(tree / "d", "ID-400", "L_PAROTID", "Spinal Cord")
    import_dicom(tree, dataset)
    assert read_voxel_counts(dataset)["patient003_scan1"] == {"Gland/L": 24}
    assert images.items() < get_file_versions(dataset).items()
    import_dicom(tree, tmp_path / "fresh", aliases=result.aliases)
    for directory in ("imagesTr", "labelsTr"):
        assert read_decompressed_files(dataset / directory) == read_decompressed_files(tmp_path / "fresh" / directory)
    assert json.loads((dataset / "dataset.json").read_text())["labels"] == {"background": 0, "GTV": 1, "Gland/L": 2}


@pytest.mark.parametrize(
    ("change", "message"),
    [({"cord": 3}, "in quotes"), ({"cord": "null"}, "without quotes"), ({"cord": "gtv"}, "same capitalization")],
)
def test_invalid_alias_is_rejected(tree, dataset, change, message):
    edit_aliases(import_dicom(tree, dataset), change)
    with pytest.raises(InputError, match=message):
        import_dicom(tree, dataset)


def test_duplicate_alias_is_rejected(tree, dataset):
    path = import_dicom(tree, dataset).aliases
    path.write_text(path.read_text().replace("{", '{"cord": null,'))
    with pytest.raises(InputError, match='"cord" twice'):
        import_dicom(tree, dataset)


def test_duplicate_structure_fails_case_until_excluded_or_united(tree, dataset):
    import_dicom(tree, dataset)
    shutil.rmtree(tree / "c")
    write_contoured_series(tree / "c", "ID-300", "Parotid_L", "LeftParotid")
    result = import_dicom(tree, dataset)
    (failure,) = result.failures
    assert failure.startswith('ID-300: "Parotid_L" and "LeftParotid" in')
    for alias in (None, "+Parotid_L"):
        edit_aliases(result, {"LeftParotid": alias})
        assert not import_dicom(tree, dataset).failures


def test_corrupt_case_fails_and_leaves_no_files(tree, dataset):
    path = write_contoured_series(tree / "d", "ID-400", "Cord").files[0]
    path.write_bytes(path.read_bytes()[:-20])
    (failure,) = import_dicom(tree, dataset).failures
    assert failure.startswith(f"ID-400: {path} is truncated")
    assert not list(dataset.rglob("patient003*"))


def test_interrupted_import_is_invalid_and_resumes(tree, dataset, tmp_path, monkeypatch):
    import_dicom(tree, tmp_path / "uninterrupted")
    write_image = dataset_writer.write_image

    def write_then_interrupt(path, volume):
        write_image(path, volume)
        if SECOND_CASE in str(path):
            raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(dataset_writer, "write_image", write_then_interrupt)
        import_dicom(tree, dataset)
    with pytest.raises(InputError):
        find_dataset(dataset)
    completed_versions = get_file_versions(dataset / "imagesTr")
    import_dicom(tree, dataset)
    assert completed_versions.items() < get_file_versions(dataset).items()
    assert read_decompressed_files(dataset) == read_decompressed_files(tmp_path / "uninterrupted")


def test_channel_in_another_frame_requires_registration(tmp_path, dataset):
    tree = tmp_path / "tree"
    ct = write_contoured_series(tree, "P1", "GTV", orientation=TILTED, direction=(0, 0, 1))
    mr = SyntheticSeries("MR", frame="1.2.4").write(tree)
    (failure,) = import_dicom(tree, dataset, channels=["CT", "MR"]).failures
    assert "different frames of reference" in failure
    for offset in (1, 3):
        ct.write_registration(tree / "reg", mr, make_translation(offset, 0, 0))
        assert not import_dicom(tree, dataset).failures
        (case,) = find_dataset(dataset).cases
        for synthetic_series, points in (
            (ct, ct.get_voxel_centers()),
            (mr, mr.get_voxel_centers() + np.array([offset, 0, 0])),
        ):
            volume = read_volume(case.images[synthetic_series.modality].path)
            np.testing.assert_allclose(
                sample_at_points(volume.array * 1.0, volume.geometry, points), synthetic_series.pixels, atol=0.1
            )


def test_contoured_mr_series_is_first_channel(tmp_path, dataset):
    tree = tmp_path / "tree"
    SyntheticSeries("MR").write(tree, SeriesDescription="t1 post")
    synthetic_series = SyntheticSeries("MR").write(tree, SeriesDescription="t2_tse")
    synthetic_series.write_rtstruct(tree / "rs", {"GTV": [synthetic_series.make_rectangle(1)]})
    result = import_dicom(tree, dataset)
    assert (result.channels, result.failures) == (("MR_T2", "MR_T1c"), ())


def test_invalid_arguments_modify_no_files(tree, dataset, tmp_path):
    key = import_dicom(tree, dataset).key
    (tmp_path / "empty").mkdir()
    (tmp_path / "unrelated").mkdir()
    (tmp_path / "unrelated" / "notes.txt").write_text("unrelated")
    before = read_files(tmp_path)
    for arguments, message in [
        ({"dataset": tmp_path / "unrelated"}, "not created by an import"),
        ({"dataset": tree / "out"}, "never modified"),
        ({"key": dataset / "key.json"}, "may identify patients"),
        ({"key": key.with_name("missing.json")}, "cannot be preserved"),
        ({"channels": ["PET", "CT"]}, "List that channel first"),
        ({"tree": tmp_path / "empty"}, "no RTSTRUCT or SEG"),
        ({"channels": ["CT", "MR"]}, 'matches channel "MR"'),
        ({"channels": ["CT", "ct"]}, "non-empty, unique names"),
    ]:
        with pytest.raises(InputError, match=message):
            import_dicom(**{"tree": tree, "dataset": dataset} | arguments)
    assert read_files(tmp_path) == before


@pytest.mark.real_data
def test_sarcoma_patient_is_imported(real_data, dataset):
    result = import_dicom(real_data / "formats" / "sarcoma_dicom" / "dicom", dataset)
    assert result.channels == ("CT", "PET", "MR")
    assert read_voxel_counts(dataset)[FIRST_CASE]["GTV_Mass_CT"] == 17_090


def test_excluded_roi_name_is_removed_from_dataset(tmp_path):
    tree, dataset = tmp_path / "export", tmp_path / "data"
    for patient, name in (("P1", "Liver"), ("P2", "Doe")):
        synthetic_series = SyntheticSeries(patient=patient).write(tree / patient)
        synthetic_series.write_rtstruct(tree / patient / "rs", {name: [synthetic_series.make_rectangle(1)]})
    aliases = import_dicom(tree, dataset).aliases
    aliases.write_text(json.dumps({"Liver": "Liver", "Doe": None}))
    import_dicom(tree, dataset)
    assert not [path for path in dataset.rglob("*.json") if "Doe" in path.read_text()]
    aliases.unlink()
    assert import_dicom(tree, dataset).structures == ("Doe", "Liver")


def test_mr_sequences_in_separate_frames_are_separate_channels(tmp_path, dataset):
    tree = tmp_path / "tree"
    ct = write_contoured_series(tree, "P1", "GTV")
    for index, description in enumerate(("T1", "T2")):
        series = SyntheticSeries("MR", frame=f"1.3.{index}").write(tree, SeriesDescription=description)
        ct.write_registration(tree / f"reg{index}", series, make_translation(index, 0, 0))
    result = import_dicom(tree, dataset)
    assert not result.failures
    assert result.channels == ("CT", "MR_T1", "MR_T2")


def test_contoured_mr_of_unknown_weighting_is_first_channel(tmp_path, dataset):
    write_contoured_series(tmp_path / "tree", "P1", "GTV", modality="MR")
    SyntheticSeries("MR").write(tmp_path / "tree", SeriesDescription="T2")
    result = import_dicom(tmp_path / "tree", dataset)
    assert not result.failures
    assert result.channels == ("MR", "MR_T2")
