import re
import shutil
import subprocess
from dataclasses import replace
from datetime import datetime

import pydicom
import pytest

from autoseg import __version__
from autoseg.core.errors import InputError
from autoseg.io.dicom.writer_options import WriterOptions
from tests.io.dicom.builders import SyntheticSeries
from tests.io.dicom.helpers import find_single_case, make_segmentation

OPTIONS = WriterOptions(
    model_name="Neck",
    model_version="3",
    model_hash="ab" * 32,
    roi_names={"GTV": "Tümör 腫瘍"},
    roi_colors={"GTV": (255, 0, 0)},
    roi_descriptions={"GTV": "volume\\outlier\n" * 200},
    review_flags=("GTV reaches the edge", "x" * 2000),
    superseded_uid="1.2.9",
    uid_seed="delivery 1",
    created=datetime(2024, 5, 6, 7, 8, 9),
)


def write_instance(directory, output_format, options=OPTIONS, **image_attributes):
    series = SyntheticSeries(series_uid="1.2.3.4").write(
        directory / "ct", SOPInstanceUID=lambda index: f"1.2.3.4.{index}", **image_attributes
    )
    case, path = find_single_case(directory / "ct"), directory / "result.dcm"
    segmentation = make_segmentation(case.reference.grid, {"GTV": series.pixels > 900, "Liver": series.pixels < 50})
    instance_uid = getattr(case, f"write_{output_format}")(path, segmentation, options)
    assert pydicom.dcmread(path).SOPInstanceUID == instance_uid
    return path


@pytest.mark.parametrize(
    ("output_format", "keyword"), [("rtstruct", "StructureSetDescription"), ("seg", "ImageComments")]
)
def test_model_date_and_flags_are_stored(tmp_path, output_format, keyword):
    dataset = pydicom.dcmread(write_instance(tmp_path, output_format))
    (model,) = dataset.ContributingEquipmentSequence
    assert (model.ManufacturerModelName, model.SoftwareVersions, model.DeviceSerialNumber) == ("Neck", "3", "ab" * 32)
    expected = f"autoseg {__version__}, 2024-05-06, model Neck 3, hash {'ab' * 32}. CHECK: GTV reaches the edge"
    assert expected in dataset.get(keyword)
    assert len(dataset.get(keyword)) == 1024
    assert dataset.SeriesDescription.endswith("REVISED CHECK")
    assert dataset.get(keyword).startswith("Supersedes 1.2.9.")


def test_local_names_and_colors_keep_roi_type(tmp_path):
    rtstruct = pydicom.dcmread(write_instance(tmp_path, "rtstruct"))
    assert [roi.ROIName for roi in rtstruct.StructureSetROISequence] == ["Tümör 腫瘍", "Liver"]
    assert rtstruct.ROIContourSequence[0].ROIDisplayColor == [255, 0, 0]
    assert rtstruct.RTROIObservationsSequence[0].RTROIInterpretedType == "GTV"
    segment = pydicom.dcmread(write_instance(tmp_path, "seg")).SegmentSequence[0]
    assert segment.SegmentLabel == "Tümör 腫瘍"
    # sRGB red is L* 53.24, a* 80.09, b* 67.20.
    expected = [53.24 * 655.35, (80.09 + 128) * 257, (67.20 + 128) * 257]
    assert list(segment.RecommendedDisplayCIELabValue) == pytest.approx(expected, abs=10)


def test_colliding_local_names_are_rejected(tmp_path):
    with pytest.raises(InputError, match="Two structures have the ROI name"):
        write_instance(tmp_path, "rtstruct", WriterOptions(roi_names={"GTV": "liver"}))


def test_seed_reproduces_files_and_separates_uids(tmp_path):
    uids = set()
    for output_format in ("rtstruct", "seg"):
        expected = write_instance(tmp_path, output_format).read_bytes()
        assert write_instance(tmp_path, output_format).read_bytes() == expected
        for seed in ("delivery 1", "delivery 2"):
            dataset = pydicom.dcmread(write_instance(tmp_path, output_format, replace(OPTIONS, uid_seed=seed)))
            uids |= {dataset.SOPInstanceUID, dataset.SeriesInstanceUID}
    assert len(uids) == 8


def test_seg_inherits_lossy_compression_of_any_slice(tmp_path):
    assert pydicom.dcmread(write_instance(tmp_path, "seg")).LossyImageCompression == "00"
    path = write_instance(
        tmp_path, "seg", LossyImageCompression=lambda index: "01" if index == 3 else "00", LossyImageCompressionRatio=8
    )
    dataset = pydicom.dcmread(path)
    assert (dataset.LossyImageCompression, dataset.LossyImageCompressionRatio) == ("01", 8)


@pytest.mark.skipif(not shutil.which("dciodvfy"), reason="dciodvfy is not installed")
@pytest.mark.parametrize("output_format", ["rtstruct", "seg"])
def test_dciodvfy_accepts_every_option(tmp_path, output_format):
    path = write_instance(tmp_path, output_format, LossyImageCompression="01")
    report = subprocess.run(["dciodvfy", path], capture_output=True, text=True, errors="replace").stderr
    assert not re.findall(".*Error.*", report)
