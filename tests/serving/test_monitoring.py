import re

import pytest

import autoseg
from autoseg.serving.control_charts import ControlChart
from autoseg.serving.monitoring import read_structure_charts, write_monitoring_page
from tests.io.dicom.builders import edit_dicom_file, rasterize_rtstruct
from tests.serving.fixtures import write_series


def return_structure_set(node, series, path, first_slice=2, roi_name="Organ", **attributes):
    rois = {roi_name: [series.make_rectangle(index) for index in range(first_slice, 6)], "Couch": []}
    edit_dicom_file(series.write_rtstruct(path, rois), **{"ApprovalStatus": "APPROVED"} | attributes)
    node.receive_files([*series.files, path])
    node.run_until_idle()


@pytest.fixture
def node_and_series(start_node, tmp_path, deliveries):
    node, series = start_node(), write_series(tmp_path)
    node.receive_files(series.files)
    node.run_until_idle()
    return node, series


def test_last_approved_set_is_scored_against_the_sent_one(node_and_series, tmp_path, deliveries):
    node, series = node_and_series
    return_structure_set(node, series, tmp_path / "later", 2, "organ", ReviewDate="20200202")
    return_structure_set(node, series, tmp_path / "earlier", 4, ReviewDate="20200201")
    (delivery,) = deliveries
    delivery.save_as(tmp_path / "sent")
    sent, approved = (
        rasterize_rtstruct(tmp_path / "sent", series)["Organ"],
        rasterize_rtstruct(tmp_path / "later", series)["organ"],
    )
    (charts,) = read_structure_charts(node.database)
    assert charts.dice.values == pytest.approx([200 * (sent & approved).sum() / (sent.sum() + approved.sum())])
    assert 0 < charts.added_path.values[0] <= 4 * 16  # four rectangles with 16 boundary pixels
    write_monitoring_page(node.directory, node.database)
    page = node.directory.page_path.read_text()
    assert page.count("<title>Job 1: ") == 2
    assert not re.search(r'(src|href)="http', page)


def test_approved_cases_can_be_imported_until_retention(node_and_series, tmp_path):
    node, series = node_and_series
    return_structure_set(node, series, tmp_path / "approved")
    autoseg.import_dicom(node.directory.approved_directory, tmp_path / "Dataset")
    assert len(list((tmp_path / "Dataset" / "imagesTr").iterdir())) == 1
    node.spool.delete_expired_studies(0)
    assert not list(node.directory.path.rglob("*.dcm"))


@pytest.mark.parametrize(
    ("attributes", "expected_notice"),
    [({"ApprovalStatus": "UNAPPROVED"}, "not APPROVED"), ({"PatientID": "P18"}, "no result was sent")],
)
def test_unapproved_or_foreign_set_is_not_scored(node_and_series, tmp_path, attributes, expected_notice):
    node, series = node_and_series
    return_structure_set(node, series, tmp_path / "returned", **attributes)
    assert read_structure_charts(node.database) == []
    assert expected_notice in node.get_status().notices[0].message


def test_control_limit_is_fixed_by_the_baseline():
    values = [89, 91] * 10 + [84, 99] + [89.5] * 9
    chart = ControlChart.from_values(range(len(values)), values, higher_is_better=True)
    assert chart.limit == pytest.approx(90 - 2.66 * 2, abs=0.01)
    assert chart.signal_indices == [20, 30]
    assert ControlChart.from_values(range(len(values)), values, higher_is_better=False).signal_indices == [21]


def test_short_series_has_no_control_limit():
    assert ControlChart.from_values([1, 2], [90, 10], higher_is_better=True).limit is None
