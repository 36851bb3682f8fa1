"""The states in which an incomplete or wrong contour could be delivered, or a correct one lost."""

import logging

import numpy as np
import pydicom
import pytest

import autoseg
from autoseg.cli.status import format_node
from autoseg.serving.jobs import compute_retry_delay
from autoseg.serving.monitoring import write_monitoring_page
from autoseg.serving.routes import Route
from autoseg.serving.spool import UNRELEASED_SETTLE_FACTOR
from tests.io.dicom.builders import edit_dicom_file, rasterize_rtstruct
from tests.serving.fixtures import SETTLE_SECONDS, get_referenced_series, write_series
from tests.serving.peers import open_association, run_destination


def count_referenced_images(structure_set):
    return len(get_referenced_series(structure_set).ContourImageSequence)


def test_shuffled_and_repeated_slices_give_the_contours_of_predict(start_node, tmp_path, deliveries):
    node, series = start_node(), write_series(tmp_path / "in")
    for paths in (series.files[5:1:-1], series.files[::2], series.files[1::2]):
        node.receive_files(paths)
        node.run_until_idle(SETTLE_SECONDS / 2)
    assert not deliveries
    node.run_until_idle()
    (delivery,) = deliveries
    delivery.save_as(tmp_path / "delivery.dcm")
    autoseg.predict(tmp_path / "in", tmp_path / "out", tmp_path / "model.safetensors", format="rtstruct")
    mask, expected_mask = (
        rasterize_rtstruct(tmp_path / name, series)["Organ"] for name in ("delivery.dcm", "out/P17.dcm")
    )
    assert 0 < mask.mean() < 1
    assert np.array_equal(mask, expected_mask)


@pytest.mark.parametrize("indices", [[0, 1, 2, 4, 5, 6, 7], [0, 2, 4, 6], [0, 2, 5, 7]])
def test_series_with_a_gap_is_segmented_only_when_complete(start_node, tmp_path, deliveries, indices):
    node, paths = start_node(), write_series(tmp_path).files
    node.receive_files([paths[index] for index in indices])
    node.run_until_idle()
    assert not deliveries
    assert "gap" in node.get_status().jobs_to_review[0].message
    node.receive_files(paths)
    node.run_until_idle()
    assert list(map(count_referenced_images, deliveries)) == [8]
    assert node.get_states() == ["delivered"]


@pytest.mark.parametrize(
    ("selection", "attributes", "expected_flag"),
    [
        (slice(2, None), {}, "first InstanceNumber is 3"),
        (slice(6), {"ImagesInAcquisition": 8}, "ImagesInAcquisition is 8"),
        (slice(None, None, 2), {"SliceThickness": 4}, "not consecutive"),
    ],
)
def test_signs_of_missing_slices_are_flagged(
    start_node, tmp_path, deliveries, caplog, selection, attributes, expected_flag
):
    node = start_node()
    node.receive_files(write_series(tmp_path, **attributes).files[selection])
    node.run_until_idle()
    assert expected_flag in deliveries[0].StructureSetDescription
    assert expected_flag in node.get_status().jobs_to_review[0].message
    assert expected_flag in caplog.text


def test_pet_waits_for_its_number_of_slices(start_node, tmp_path):
    node = start_node(["PET"])
    node.receive_files(write_series(tmp_path, "PT", NumberOfSlices=8).files[:6])
    node.run_worker()
    assert "6 of 8 slices" in node.get_status().jobs[0].message


@pytest.mark.parametrize("is_resumed", [False, True])
def test_interrupted_transfer_waits_longer_and_is_then_flagged(start_node, tmp_path, deliveries, is_resumed):
    node, paths = start_node(), write_series(tmp_path).files
    datasets = list(map(pydicom.dcmread, paths[:5]))
    with open_association(node.port, datasets) as association:
        for dataset in datasets:
            association.send_c_store(dataset)
        association.abort()
    node = start_node()
    node.run_until_idle(2 * SETTLE_SECONDS)
    assert not deliveries
    if is_resumed:
        node.receive_files(paths[5:])
    node.run_until_idle(SETTLE_SECONDS * (1 if is_resumed else UNRELEASED_SETTLE_FACTOR))
    (delivery,) = deliveries
    assert ("interrupted" not in delivery.StructureSetDescription) == is_resumed


def test_late_slice_supersedes_the_delivered_result(start_node, tmp_path, deliveries):
    node, paths = start_node(), write_series(tmp_path).files
    for batch in (paths[:7], paths[7:]):
        node.receive_files(batch)
        node.run_until_idle()
    first, second = deliveries
    assert second.SOPInstanceUID != first.SOPInstanceUID
    assert count_referenced_images(second) == 8
    assert f"Supersedes {first.SOPInstanceUID}" in second.StructureSetDescription
    assert node.get_states() == ["superseded", "delivered"]


def test_late_slice_that_reveals_a_gap_withdraws_the_result(start_node, tmp_path, deliveries):
    node, paths = start_node(), write_series(tmp_path).files
    for batch in (paths[:5], paths[7:]):
        node.receive_files(batch)
        node.run_until_idle()
    (delivery,) = deliveries
    assert f"Discard the result {delivery.SOPInstanceUID}" in node.get_status().jobs_to_review[0].message


def test_result_is_withheld_if_a_slice_arrives_during_prediction(start_node, tmp_path, deliveries, monkeypatch):
    node, paths = start_node(), write_series(tmp_path).files
    write_result = Route.write_result
    with monkeypatch.context() as patch:
        patch.setattr(Route, "write_result", lambda *values: node.receive_files(paths[7:]) or write_result(*values))
        node.receive_files(paths[:7])
        node.run_until_idle()
    assert not deliveries
    node.run_until_idle()
    assert list(map(count_referenced_images, deliveries)) == [8]
    assert "Supersedes" not in deliveries[0].StructureSetDescription


@pytest.mark.parametrize(("attributes", "delivery_count"), [({"StationName": "TPS"}, 1), ({"RescaleIntercept": 9}, 2)])
def test_repeated_instance_supersedes_only_if_its_voxels_differ(
    start_node, tmp_path, deliveries, attributes, delivery_count
):
    node, paths = start_node(), write_series(tmp_path).files
    for _ in range(2):
        node.receive_files(paths)
        node.run_until_idle()
        edit_dicom_file(paths[3], **attributes)
    assert len({delivery.SOPInstanceUID for delivery in deliveries}) == len(deliveries) == delivery_count


@pytest.mark.parametrize(
    "foreign_attributes",
    [
        {"patient": "P18"},
        {"StudyInstanceUID": "1.2.9"},
        {"PatientName": "Other^Person"},
        {"FrameOfReferenceUID": "1.9"},
    ],
)
def test_channel_of_another_patient_study_or_frame_is_not_used(start_node, tmp_path, deliveries, foreign_attributes):
    node = start_node(["CT", "PET"])
    node.receive_files(write_series(tmp_path).files + write_series(tmp_path, "PT", **foreign_attributes).files)
    node.run_until_idle()
    assert not deliveries
    assert node.get_status().jobs_to_review


@pytest.mark.parametrize("modalities", [("CT", "PT"), ("PT", "CT")])
def test_model_waits_for_all_channels(start_node, tmp_path, deliveries, modalities):
    node = start_node(["CT", "PET"])
    for modality, expected_state in zip(modalities, ["waiting", "delivered"], strict=True):
        node.receive_files(write_series(tmp_path, modality).files)
        node.run_until_idle()
        assert node.get_states() == [expected_state]
    assert len(deliveries) == 1


def test_channel_match_selects_one_of_two_series(start_node, tmp_path, deliveries):
    node = start_node(["CT", "PET"], routes=[{"channel_match": {"PET": {"SeriesDescription": "WB*"}}}])
    node.receive_files(write_series(tmp_path).files + write_series(tmp_path, "PT", SeriesDescription="Head").files)
    node.run_until_idle()
    assert not deliveries
    node.receive_files(write_series(tmp_path, "PT", SeriesDescription="WB AC").files)
    node.run_until_idle()
    assert node.get_states() == ["delivered", "skipped"]


def test_route_applies_local_names_and_records_the_model(start_node, tmp_path, deliveries):
    (tmp_path / "names.json").write_text('{"Organ": "Local name"}')
    node = start_node(routes=[{"structures": ["Organ"], "names": "names.json"}])
    node.receive_files(write_series(tmp_path).files)
    node.run_until_idle()
    assert [roi.ROIName for roi in deliveries[0].StructureSetROISequence] == ["Local name"]
    assert node.get_status().jobs[0].model == str(node.routes[0].predictor.identities[0])


def test_channel_that_is_still_arriving_is_not_used(start_node, tmp_path, deliveries):
    node = start_node(["CT", "PET"])
    node.receive_files(write_series(tmp_path).files)
    node.run_until_idle(0.6 * SETTLE_SECONDS)
    node.receive_files(write_series(tmp_path, "PT").files[:6])
    node.run_until_idle(0.6 * SETTLE_SECONDS)
    assert node.get_states() == ["queued"]


def test_optional_channel_is_awaited_until_its_timeout(start_node, tmp_path, deliveries):
    node = start_node(["CT", "PET"], optional=["PET"])
    node.receive_files(write_series(tmp_path).files)
    node.run_until_idle()
    assert node.get_states() == ["waiting"]
    node.run_until_idle(600)
    assert "without channel PET" in deliveries[0].StructureSetDescription


def test_series_that_is_split_between_patient_ids_is_not_segmented(start_node, tmp_path):
    node = start_node()
    node.receive_files(write_series(tmp_path, PatientID=lambda index: "P17" if index < 4 else "P18").files)
    node.run_worker()
    assert node.get_states() == ["waiting", "waiting"]


def test_routes_match_by_called_title_and_by_tags(start_node, tmp_path, deliveries):
    routes = [
        {"name": "neck", "match": {"BodyPartExamined": "*neck", "ImageType": "AXIAL"}},
        {"name": "seg", "called_ae_title": "AUTOSEG_SEG", "format": "seg"},
    ]
    node = start_node(routes=routes)
    node.receive_files(write_series(tmp_path, BodyPartExamined="HEADNECK").files)
    node.receive_files(write_series(tmp_path, BodyPartExamined="PELVIS").files)
    node.receive_files(write_series(tmp_path, BodyPartExamined="NECK").files, called_title="AUTOSEG_SEG")
    node.receive_files(write_series(tmp_path, "MR", BodyPartExamined="NECK").files)
    node.run_until_idle()
    assert node.get_states() == ["delivered", "skipped", "delivered", "skipped"]
    assert [delivery.Modality for delivery in deliveries] == ["RTSTRUCT", "SEG"]


def test_sending_backs_off_and_repeats_the_same_instance(start_node, tmp_path, destination_port):
    node, statuses = start_node(), [0xA700, 0xC000, 0xB000]
    node.receive_files(write_series(tmp_path).files)
    node.run_worker()
    node.run_senders()
    assert "unreachable" in node.get_status().jobs_to_review[0].message
    due_times = []
    with run_destination(destination_port, lambda: statuses.pop(0)) as datasets:
        while due_time := node.get_status().jobs[0].due_time:
            due_times.append(due_time)
            node.clock_offset += 2 ** len(due_times)
            node.run_senders()
    assert len(due_times) == 3
    assert datasets == [datasets[0]] * 3
    assert node.get_states() == ["delivered"]


def test_retry_delay_doubles_up_to_its_limit():
    assert [compute_retry_delay(count) for count in (1, 2, 3, 10, 10**6)] == [1, 2, 4, 300, 300]


@pytest.mark.parametrize(
    "target", ["routes.Route.write_result", "worker.sync_directory", "jobs.JobQueue.finish_sending"]
)
def test_job_survives_a_kill_with_the_same_uids(start_node, tmp_path, deliveries, monkeypatch, target):
    def interrupt(*_):
        raise KeyboardInterrupt

    node = start_node()
    node.receive_files(write_series(tmp_path).files)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(f"autoseg.serving.{target}", interrupt)
        node.run_until_idle()
    node = start_node()
    node.run_until_idle(2 * SETTLE_SECONDS)
    assert node.get_states() == ["delivered"]
    assert deliveries == [deliveries[0]] * (2 if target.endswith("sending") else 1)


def test_unexpected_error_fails_one_job_until_it_is_sent_again(start_node, tmp_path, deliveries, monkeypatch, caplog):
    def fail(*_):
        raise ValueError("Phantom")

    node, paths = start_node(), write_series(tmp_path, PatientName="Phantom").files
    with monkeypatch.context() as patch:
        patch.setattr(Route, "write_result", fail)
        node.receive_files(paths)
        node.run_until_idle()
    assert node.get_states() == ["failed"]
    assert "Phantom" not in caplog.text
    node.receive_files(paths)
    node.run_until_idle()
    assert node.get_states() == ["delivered"]


def test_refusal_is_in_log_page_and_status_without_patient_data(start_node, tmp_path, caplog):
    caplog.set_level(logging.INFO, "autoseg")
    node = start_node(["CT", "PET"])
    for modality in ("CT", "PT", "PT"):
        attributes = {"PatientName": "Doe^Jane", "SeriesDescription": "for Mrs Roe <b>"}
        node.receive_files(write_series(tmp_path, modality, "MRN4711", **attributes).files)
    node.run_worker()
    write_monitoring_page(node.directory, node.database)
    text = "\n".join([caplog.text, node.directory.page_path.read_text(), *format_node(node.get_status(), False)])
    assert text.count("2 series match") == 3
    assert "Set channel_match" in text
    assert [word for word in ("Doe", "Jane", "Roe", "MRN4711", "19000102") if word in text] == []


def test_retention_deletes_images_but_keeps_an_unsent_result(start_node, tmp_path, destination_port):
    node, paths = start_node(), write_series(tmp_path).files
    node.receive_files(paths)
    node.spool.delete_expired_studies(0)
    node.run_worker()
    node.spool.delete_expired_studies(10 * SETTLE_SECONDS)
    assert len(list(node.directory.path.rglob("*.dcm"))) == 9
    node.spool.delete_expired_studies(SETTLE_SECONDS / 2)
    assert len(list(node.directory.path.rglob("*.dcm"))) == 1
    with run_destination(destination_port):
        node.run_until_idle()
    node.spool.delete_expired_studies(SETTLE_SECONDS / 2)
    assert not list(node.directory.path.rglob("*.dcm"))
    node.receive_files(paths[:4])
    node.run_worker()
    assert node.get_states() == ["delivered", "waiting"]
