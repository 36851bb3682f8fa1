"""Named structures, invalid cases, DICOM series, several predictions and the output directory of `evaluate`."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import tifffile
from typer.testing import CliRunner

import autoseg
from autoseg import IncompleteEvaluationError, InputError, Segmentation
from autoseg.cli.app import app
from autoseg.core.dataset import Structure
from autoseg.core.geometry import Geometry, Volume
from autoseg.core.segmentation import Crop
from autoseg.evaluation.summary import read_metrics_csv
from autoseg.io.images import write_image
from autoseg.io.segments import write_segments
from autoseg.reporting.page import ReportPage
from autoseg.schemas.review import ModelIdentity, ProvenanceRecord
from tests.io.dicom.builders import ORIENTATIONS, SyntheticSeries, edit_dicom_file
from tests.io.dicom.helpers import find_single_case, make_segmentation
from tests.reporting.pages import MARKUP, ParsedPage
from tests.support import make_geometry

GEOMETRY = make_geometry((4, 8, 12), spacing=(3, 2, 2), center=(10, 20, 30))


@pytest.fixture(autouse=True)
def enter_temporary_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def skip_charts(monkeypatch):
    """Rendering takes most of the time of a small evaluation."""
    monkeypatch.setattr(ReportPage, "render_html", lambda page: '<meta name="generator" content="autoseg">')


def make_mask(start=0, stop=4):
    mask = np.zeros(GEOMETRY.shape, bool)
    mask[1:3, 2:6, start:stop] = True
    return mask


def write_labels(path, labels=None, geometry=GEOMETRY):
    write_image(Path(path), Volume((make_mask() if labels is None else labels).astype(np.uint8), geometry))


def write_named_masks(path, masks):
    segmentation = Segmentation(GEOMETRY, {name: Crop.from_array(mask) for name, mask in masks.items()})
    write_segments(Path(path), segmentation)


def write_metadata(directory, labels, **keys):
    content = {"channel_names": {"0": "CT"}, "labels": {"background": 0, **labels}, **keys}
    Path(directory, "dataset.json").write_text(json.dumps(content))


def write_record(case_name, structure_name, **fields):
    structures = [Structure(name=structure_name, value=1)]
    record = ProvenanceRecord(model_hash="a" * 24, structures=structures, input_hash="", **{"outputs": {}} | fields)
    record.save(Path(f"out/.autoseg/{case_name}.json"))


def get_mean_dice(summary):
    return {name: aggregate.get_mean("dice") for name, aggregate in summary.structures.items()}


def evaluate_incompletely(*arguments):
    with pytest.raises(IncompleteEvaluationError) as caught:
        autoseg.evaluate(*arguments)
    return caught.value.result, {error.case: error.message for error in caught.value.errors}


def write_contoured_series(directory, patient, **options):
    series = SyntheticSeries(patient=patient, **options)
    series.write(Path(directory))
    series.write_rtstruct(Path(directory, "rs.dcm"), {"GTV": [series.make_rectangle(2)]})
    return series


def parse_report(directory):
    return ParsedPage(Path(directory, "report.html").read_text("utf-8"))


@pytest.mark.usefixtures("skip_charts")
class TestStructureNames:
    @pytest.mark.parametrize("reference_path", ["ref/a.seg.nrrd", "ref/a/Segmentation.seg.nrrd"])
    @pytest.mark.parametrize("second_mask", [make_mask(6, 9), make_mask(2, 9)], ids=["disjoint", "layered"])
    def test_segments_match_by_name(self, reference_path, second_mask):
        write_named_masks(reference_path, {"Parotid_L": make_mask(), "GTV": second_mask})
        write_named_masks("out/a.seg.nrrd", {"gtv": second_mask, "Lt Parotid": make_mask()})
        assert get_mean_dice(autoseg.evaluate("out", "ref")) == {"Parotid_L": 1, "GTV": 1}

    def test_default_segment_names_match_between_slicer_files(self):
        write_named_masks("ref/a.seg.nrrd", {"Segment_1": make_mask(), "Segment_2": make_mask(6, 9)})
        write_named_masks("out/a.seg.nrrd", {"Segment_2": make_mask(6, 9), "Segment_1": make_mask()})
        assert autoseg.evaluate("out", "ref").mean_dice == 1

    def test_unnamed_values_require_declaration_to_match_several_names(self):
        write_named_masks("ref/a.seg.nrrd", {"Liver": make_mask(), "Tumor": make_mask(6, 9)})
        write_labels("out/a.nii.gz", 2 * make_mask() + make_mask(6, 9))
        with pytest.raises(InputError, match=r"a.nii.gz has label values without names.*Liver, Tumor.*dataset.json"):
            autoseg.evaluate("out", "ref")
        write_metadata("out", {"Tumor": 1, "Liver": 2})
        assert get_mean_dice(autoseg.evaluate("out", "ref")) == {"Liver": 1, "Tumor": 1}

    def test_binary_mask_matches_sole_name(self):
        write_named_masks("ref/a.seg.nrrd", {"GTV": make_mask()})
        write_labels("out/a.nii.gz", 255 * make_mask())
        assert get_mean_dice(autoseg.evaluate("out", "ref")) == {"GTV": 1}
        assert get_mean_dice(autoseg.evaluate("ref", "out")) == {"GTV": 1}

    def test_disjoint_names_require_aliases(self):
        write_named_masks("ref/a.seg.nrrd", {"GTV": make_mask()})
        write_labels("out/a/Tumor.nii.gz")
        with pytest.raises(InputError, match=r"Only the predictions have Tumor.*GTV.*--aliases"):
            autoseg.evaluate("out", "ref")
        Path("aliases.json").write_text('{"Tumor": "GTV"}')
        assert autoseg.evaluate("out", "ref", aliases="aliases.json").mean_dice == 1

    def test_label_map_in_case_directory_keeps_its_values(self):
        write_labels("ref/a/segmentation.nii.gz", make_mask() + 2 * make_mask(6, 9))
        write_labels("out/a/segmentation.nii.gz", 2 * make_mask() + make_mask(6, 9))
        assert get_mean_dice(autoseg.evaluate("out", "ref")) == {"1": 0, "2": 0}

    def test_unevaluated_predicted_structure_is_logged(self, caplog):
        write_named_masks("ref/a.seg.nrrd", {"Liver": make_mask()})
        write_named_masks("out/a.seg.nrrd", {"Liver": make_mask(), "Cyst": make_mask(6, 9)})
        autoseg.evaluate("out", "ref")
        assert "does not annotate it: Cyst (a)" in caplog.text

    def test_local_roi_names_map_back_to_model_structures(self):
        write_named_masks("ref/a.seg.nrrd", {"Brainstem": make_mask()})
        write_named_masks("out/a.seg.nrrd", {"Hirnstamm 1": make_mask()})
        write_record("a", "Brainstem", roi_names={"Brainstem": "Hirnstamm 1"})
        assert get_mean_dice(autoseg.evaluate("out", "ref")) == {"Brainstem": 1}


@pytest.mark.usefixtures("skip_charts")
class TestInvalidCases:
    @pytest.fixture(autouse=True)
    def write_cases(self, enter_temporary_directory):
        for path in ("ref/a.nii.gz", "ref/b.nii.gz", "out/a.nii.gz", "out/b.nii.gz"):
            write_labels(path)

    @pytest.mark.parametrize("is_missing", [False, True], ids=["empty", "missing"])
    def test_miss_distance_is_not_limited_to_cropped_reference(self, is_missing):
        Path("ref/b.nii.gz").unlink()
        crop = make_segmentation(GEOMETRY.crop(np.s_[1:3, 2:6, 0:4]), {"GTV": np.ones((2, 4, 4), bool)})
        write_segments(Path("ref/b.seg.nrrd"), crop)
        write_labels("out/b.nii.gz", np.zeros(GEOMETRY.shape))
        if is_missing:
            Path("out/b.nii.gz").unlink()
        autoseg.evaluate("out", "ref", "metrics")
        (_, miss) = read_metrics_csv(Path("metrics"), ())
        assert miss.reference_ml == pytest.approx(32 * 12 / 1000)
        assert miss.hd95_mm > 1000

    def test_invalid_prediction_is_miss(self):
        Path("out/b.nii.gz").write_bytes(b"truncated")
        summary, messages = evaluate_incompletely("out", "ref")
        assert summary.mean_dice == 0.5
        assert list(messages) == ["b"]
        assert summary.caveat == "Counted as misses, because their predictions are invalid: b."

    @pytest.mark.parametrize("file_name", ["b.nii.gz", "b.nii", "c.mgz"])
    def test_invalid_reference_is_excluded_with_exit_status_1(self, file_name):
        Path("ref", file_name).write_bytes(b"truncated")
        result = CliRunner().invoke(app, ["evaluate", "-p", "out", "-r", "ref", "--json"], catch_exceptions=False)
        assert result.exit_code == 1
        assert file_name in result.stderr
        assert json.loads(result.stdout)["overall"]["metrics"]["dice"]["mean"] == 1
        assert json.loads(result.stdout)["caveat"].startswith("Excluded")

    @pytest.mark.parametrize("name", ["absent", "notes.txt", "empty"])
    def test_path_without_masks_is_rejected(self, name):
        Path("notes.txt").touch()
        Path("empty").mkdir()
        with pytest.raises(InputError, match=r"no images|does not exist"):
            autoseg.evaluate(name, "ref")

    def test_nothing_is_written_if_every_prediction_is_invalid(self):
        for name in "ab":
            Path(f"out/{name}.nii.gz").write_bytes(b"truncated")
        with pytest.raises(InputError, match="2 errors"):
            autoseg.evaluate("out", "ref")
        assert not Path("out/evaluation").exists()

    def test_conflicting_geometry_requires_pairing(self):
        affine = GEOMETRY.affine.copy()
        affine[:3, 3] = 0
        write_labels("out/b.nii.gz", geometry=Geometry(GEOMETRY.shape, affine))
        assert "ambiguous" in evaluate_incompletely("out", "ref")[1]["b"]
        write_metadata("ref", {"GTV": 1}, pairing="index")
        assert autoseg.evaluate("out", "ref").mean_dice == 1

    @pytest.mark.parametrize("file_name", ["cases.csv", "summary.json", "report.html"])
    @pytest.mark.parametrize("is_edited_output", [False, True])
    def test_user_file_is_replaced_only_with_overwrite(self, file_name, is_edited_output):
        path = Path("metrics", file_name)
        path.parent.mkdir()
        if is_edited_output:
            autoseg.evaluate("out", "ref", "metrics")
        with path.open("a") as file:
            file.write("notes")
        with pytest.raises(InputError, match=rf"{file_name}.*--overwrite"):
            autoseg.evaluate("out", "ref", "metrics")
        assert path.read_text("utf-8").endswith("notes")
        assert autoseg.evaluate("out", "ref", "metrics", overwrite=True).mean_dice == 1

    def test_outputs_of_previous_call_are_removed_unless_edited(self):
        autoseg.evaluate(["out", "ref"], "ref", "metrics")
        Path("metrics/out/cases.csv").write_text("notes")
        autoseg.evaluate("out", "ref", "metrics")
        file_names = {path.as_posix() for path in Path("metrics").rglob("[!.]*.*")}
        assert file_names == {
            f"metrics/{name}" for name in ("cases.csv", "summary.json", "report.html", "out/cases.csv")
        }


@pytest.mark.usefixtures("skip_charts")
class TestDicomSeries:
    def test_contours_are_compared_only_on_their_series(self):
        write_contoured_series("ref/phase0", "P1")
        write_contoured_series("ref/phase50", "P1")
        Path("out").mkdir()
        shutil.copy("ref/phase50/rs.dcm", "out/P1.dcm")
        summary = autoseg.evaluate("out", "ref")
        assert (summary.overall.cases, summary.overall.miss_count, summary.patients) == (2, 1, 1)
        assert summary.mean_dice == 0.5
        with pytest.raises(InputError, match="No case in"):
            autoseg.evaluate("out/P1.dcm", "ref/phase0")

    def test_label_map_of_another_series_is_not_compared(self):
        write_contoured_series("ref", "P1")
        write_labels("out/P1.nii.gz")
        write_record("P1", "GTV", series_uid="1.2.3.4")
        with pytest.raises(InputError, match="No case in"):
            autoseg.evaluate("out", "ref")

    @pytest.mark.parametrize(
        ("orientation", "heights"), [("axial", (0, 3, 6, 9, 12, 15)), ("oblique", (0, 2.5, 5, 8, 10.5, 13))]
    )
    def test_missing_prediction_is_miss_without_reference_images(self, orientation, heights):
        write_contoured_series("ref/P1", "P1")
        Path("out").mkdir()
        shutil.copy("ref/P1/rs.dcm", "out/P1.dcm")
        series = SyntheticSeries(patient="P2", orientation=ORIENTATIONS[orientation], heights=heights)
        contours = [series.make_rectangle(index, bottom=42, right=53) for index in range(6)]
        series.write_rtstruct(Path("ref/P2.dcm"), {"GTV": contours})
        summary = autoseg.evaluate("out", "ref")
        assert summary.mean_dice == 0.5
        (_, miss) = read_metrics_csv(Path("out/evaluation"), ())
        assert miss.reference_ml == pytest.approx(40 * 50 * (heights[-1] + heights[1]) / 1000, rel=0.05)
        assert miss.hd95_mm > 1000

    def test_miss_distance_is_not_limited_to_stored_seg_frames(self):
        series = write_contoured_series("ref/P1", "P1")
        SyntheticSeries(patient="P2").write(Path("images"))
        case = find_single_case(Path("images"))
        case.write_seg(Path("ref/P2.dcm"), make_segmentation(case.reference.grid, {"GTV": series.pixels > 900}))
        edit_dicom_file(Path("ref/P2.dcm"), ApprovalStatus="APPROVED")
        autoseg.evaluate("ref/P1", "ref", "metrics")
        (_, miss) = read_metrics_csv(Path("metrics"), ())
        assert miss.reference_ml == pytest.approx(np.count_nonzero(series.pixels > 900) * 2 / 1000)
        assert miss.hd95_mm > 1000

    @pytest.mark.parametrize("has_images", [False, True])
    def test_contours_outside_cropped_reference_are_false_positives(self, has_images):
        series = SyntheticSeries().write(Path("out" if has_images else "images"))
        series.write_rtstruct(Path("out/P1.dcm"), {"GTV": [series.make_rectangle(index) for index in (1, 2, 3)]})
        grid = find_single_case(series.files[0].parent).reference.grid.crop(np.s_[1:3, 2:6, 3:9])
        write_labels("ref/P1.nii.gz", np.ones(grid.shape), grid)
        assert autoseg.evaluate("out", "ref").mean_dice == pytest.approx(0.8)

    def test_approved_structure_set_is_reference(self):
        series = write_contoured_series("ref", "P1")
        series.write_rtstruct(Path("ref/approved.dcm"), {"GTV": [series.make_rectangle(4)]})
        edit_dicom_file(Path("ref/approved.dcm"), ApprovalStatus="APPROVED")
        series.write_rtstruct(Path("out/P1.dcm"), {"GTV": [series.make_rectangle(4)]})
        assert autoseg.evaluate("out", "ref").mean_dice == 1


class TestSeveralPredictions:
    @pytest.fixture(autouse=True)
    def write_cases(self, enter_temporary_directory):
        for name in "ab":
            write_labels(f"ref/{name}.nii.gz")
            write_labels(f"old/out/{name}.nii.gz", make_mask(2, 6))
            write_labels(f"new/out/{name}.nii.gz")

    def test_differences_are_in_text_json_and_report(self):
        arguments = ["evaluate", "-p", "old/out", "-p", "new/out", "-r", "ref", "-o", "metrics"]
        output = json.loads(CliRunner().invoke(app, [*arguments, "--json"], catch_exceptions=False).stdout)
        assert list(output["summaries"]) == ["old/out", "new/out"]
        assert output["differences"][0]["structures"]["1"]["dice"] == {"mean": 0.5, "low": 0.5, "high": 0.5}
        assert parse_report("metrics").tables["new/out minus old/out"][1][:2] == ["1", "+50.0 +50.0 to +50.0"]
        text = autoseg.PredictionComparison.load(Path("metrics/comparison.json")).table()
        assert "+50.0 (+50.0 to +50.0)" in text
        assert "CIs are too narrow" in text

    @pytest.mark.usefixtures("skip_charts")
    def test_false_positive_of_one_model_is_paired_with_true_negative(self):
        write_labels("new/out/a.nii.gz", make_mask() + 2 * make_mask(8, 10))
        (difference,) = autoseg.evaluate(["old/out", "new/out"], "ref").differences
        assert difference.structures["2"]["dice"].mean == -1

    def test_repeated_path_is_rejected(self):
        with pytest.raises(InputError, match="distinct paths"):
            autoseg.evaluate(["old/out", "./old/out"], "ref")

    @pytest.mark.usefixtures("skip_charts")
    def test_results_display_in_notebook(self):
        write_metadata("ref", {MARKUP: 1})
        comparison = autoseg.evaluate(["old/out", "new/out"], "ref")
        summary = comparison.summaries["old/out"]
        for html in (comparison._repr_html_(), summary._repr_html_()):
            assert "<td>&lt;img" in html
            assert "<img" not in html
        assert summary.to_dataframe().loc[MARKUP, ["cases", "dice", "dice_low"]].tolist() == [2, 0.5, 0.5]
        assert comparison.to_dataframe().loc[("new/out", MARKUP), "dice"] == 1


@pytest.mark.usefixtures("skip_charts")
def test_label_suffix_is_ignored_and_patients_are_inferred():
    for name in ("patient1_frame1", "patient1_frame2", "patient2_frame1"):
        write_labels(f"ref/{name}_mask.nii.gz")
        write_labels(f"out/{name}.nii.gz")
    summary = autoseg.evaluate("out", "ref")
    assert (summary.mean_dice, summary.overall.cases, summary.patients) == (1, 3, 2)


def test_report_identifies_model():
    for path in ("ref/a.nii.gz", "out/a.nii.gz"):
        write_labels(path)
    write_record("a", "GTV", models=[ModelIdentity(name="Task01", version=2, hash="b" * 24)])
    autoseg.evaluate("out", "ref", "metrics")
    assert f"Model Task01 v2 ({'b' * 12})" in parse_report("metrics").text


def test_reference_stack_without_spacing_is_rejected(skip_charts):
    for directory_name in ("predictions", "references"):
        Path(directory_name).mkdir()
        tifffile.imwrite(f"{directory_name}/a.tif", make_mask().astype(np.uint8), photometric="minisblack")
    with pytest.raises(InputError, match="without a voxel spacing"):
        autoseg.evaluate("predictions", "references")
    Path("references/spacing.json").write_text(json.dumps({"spacing": [5, 5, 5]}))
    autoseg.evaluate("predictions", "references", "metrics")
    (row,) = read_metrics_csv(Path("metrics"), ())
    assert row.reference_ml == pytest.approx(make_mask().sum() * 0.125)
