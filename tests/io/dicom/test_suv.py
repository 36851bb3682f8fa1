import numpy as np
import pydicom
import pytest

from autoseg.core.errors import InputError
from tests.io.dicom.builders import SyntheticSeries, make_dataset
from tests.io.dicom.helpers import read_channel_volume

# 70 kg and 280 MBq at 10:00, with a half-life of an hour: 1 Bq/ml at 11:00 is an SUV of 1/2000.
TRACER_ATTRIBUTES = {
    "RadionuclideTotalDose": 280e6,
    "RadionuclideHalfLife": 3600,
    "RadiopharmaceuticalStartTime": "100000",
}
IMAGE_ATTRIBUTES = {
    "Units": "BQML",
    "DecayCorrection": "START",
    "PatientWeight": 70,
    "PatientSize": 1.75,
    "PatientSex": "F",
    "SeriesDate": "20200101",
    "SeriesTime": "110000",
    "AcquisitionTime": "110500",
    "ActualFrameDuration": 2000,
}


def measure_suv_factors(directory, tracer=(), private=None, **image_attributes):
    series = SyntheticSeries("PT", heights=(0, 2))
    series.write(
        directory,
        RadiopharmaceuticalInformationSequence=[make_dataset(**TRACER_ATTRIBUTES | dict(tracer))],
        **IMAGE_ATTRIBUTES | image_attributes,
    )
    for path in series.files if private else ():
        dataset = pydicom.dcmread(path)
        dataset.add_new(private[0], "UN", private[1])
        dataset.save_as(path)
    return read_channel_volume(directory, "PET").array.sum(axis=(1, 2)) / series.pixels.sum(axis=(1, 2))


@pytest.mark.parametrize(
    ("attributes", "expected"),
    [
        ({}, 1 / 2000),
        ({"PatientWeight": 70_000, "tracer": {"RadionuclideTotalDose": 280}}, 1 / 2000),
        ({"tracer": {"RadiopharmaceuticalStartDateTime": "20200101000000"}}, 1 / 2000),
        (
            {"tracer": {"RadiopharmaceuticalStartDateTime": "20200101100000", "RadiopharmaceuticalStartTime": "00"}},
            1 / 2000,
        ),
        ({"DecayCorrection": "ADMIN"}, 1 / 4000),
        (
            {"DecayCorrection": "NONE", "AcquisitionTime": ["105959", "115959"].__getitem__},
            [1 / 2000, 1 / 1000],
        ),
        ({"SeriesTime": "150000", "FrameReferenceTime": 301_000}, 1 / 2000),
        (
            {
                "SeriesTime": "003000",
                "AcquisitionTime": "003000",
                "tracer": {"RadiopharmaceuticalStartTime": "2330"},
            },
            1 / 2000,
        ),
        (
            {
                "tracer": {
                    "RadiopharmaceuticalStartDateTime": "19990505090000+0100",
                    "RadiopharmaceuticalStartTime": None,
                }
            },
            1 / 1000,
        ),
        (
            {
                "tracer": {
                    "RadiopharmaceuticalStartDateTime": "20191230110000",
                    "RadiopharmaceuticalStartTime": "1100",
                    "RadionuclideHalfLife": 86400,
                }
            },
            1 / 1000,
        ),
        ({"Manufacturer": "GE MEDICAL SYSTEMS", "private": (0x0009100D, b"20200101120000")}, 1 / 1000),
        ({"Manufacturer": "Other", "private": (0x0009100D, b"20200101120000")}, 1 / 2000),
        ({"Units": "CNTS", "Manufacturer": "Philips", "private": (0x70531000, b"0.25")}, 0.25),
        ({"Units": "CNTS", "Manufacturer": "Philips", "private": (0x70531009, b"4 ")}, 1 / 500),
        ({"Units": "GML"}, 1),
        ({"Units": "GML", "SUVType": "LBM"}, 70 / 51.22),
        ({"Units": "GML", "SUVType": "LBMJAMES128", "PatientSex": "M"}, 70 / 56.52),
        ({"Units": "GML", "SUVType": "LBMJANMA", "PatientSex": "M"}, 70 / 55.857),
        ({"Units": "GML", "SUVType": "IBW"}, 70 / 66.43),
        ({"Units": "CM2ML"}, 70_000 / 18_481),
    ],
)
def test_pet_is_converted_to_body_weight_suv(tmp_path, attributes, expected):
    np.testing.assert_allclose(measure_suv_factors(tmp_path, **attributes), expected, rtol=1e-4)


@pytest.mark.filterwarnings("ignore:Invalid value for VR", "ignore:The value length")
@pytest.mark.parametrize(
    "attributes",
    [
        {"SeriesTime": "11:00:00"},
        {"SeriesTime": "11"},
        {"SeriesTime": "110000.0000001"},
        {"SeriesTime": "110000+0100"},
        {"tracer": {"RadiopharmaceuticalStartDateTime": "20200101"}},
        {"tracer": {"RadiopharmaceuticalStartDateTime": "00000000100000.00-0500"}},
    ],
)
def test_abbreviated_and_nonstandard_times_are_parsed(tmp_path, attributes):
    with pydicom.config.disable_value_validation():
        np.testing.assert_allclose(measure_suv_factors(tmp_path, **attributes), 1 / 2000, rtol=1e-4)


@pytest.mark.parametrize(
    ("attributes", "cause"),
    [
        ({"Units": "PROPCNTS"}, "Units is PROPCNTS"),
        ({"Units": "CNTS"}, "Units is CNTS"),
        ({"Units": None}, "Units is missing"),
        ({"Units": "GML", "SUVType": "OTHER"}, "SUVType OTHER"),
        ({"PatientWeight": None}, "PatientWeight is missing"),
        ({"PatientWeight": 0}, "PatientWeight is 0"),
        ({"DecayCorrection": "OTHER"}, "DecayCorrection is OTHER"),
        ({"tracer": {"RadionuclideTotalDose": None}}, "RadionuclideTotalDose is missing"),
        ({"tracer": {"RadiopharmaceuticalStartTime": "120000"}}, "-60 minutes"),
        ({"tracer": {"RadiopharmaceuticalStartTime": "000000"}}, "660 minutes"),
        ({"tracer": {"RadiopharmaceuticalStartTime": "000000", "RadionuclideHalfLife": 6586}}, "660 minutes"),
        ({"tracer": {"RadiopharmaceuticalStartDateTime": "20200101090000"}}, "has the time 09:00:00"),
        ({"SeriesTime": "000000", "tracer": {"RadiopharmaceuticalStartTime": "170000"}}, "420 minutes"),
        ({"SeriesTime": "000000", "tracer": {"RadiopharmaceuticalStartTime": "000000"}}, "both 00:00:00"),
        (
            {
                "tracer": {
                    "RadiopharmaceuticalStartDateTime": "20200101000000",
                    "RadiopharmaceuticalStartTime": None,
                    "RadionuclideHalfLife": 45720,
                }
            },
            "660 minutes",
        ),
    ],
)
def test_pet_with_invalid_suv_attributes_is_rejected(tmp_path, attributes, cause):
    with pytest.raises(InputError, match=f"cannot be converted to SUV: .*{cause}"):
        measure_suv_factors(tmp_path, **attributes)


@pytest.mark.parametrize(
    ("unit", "attributes", "expected"),
    [
        ("Bq/ml", {"DecayCorrected": "YES", "DecayCorrectionDateTime": "20200101110000"}, 3 / 2000),
        ("kBq/mL", {"DecayCorrected": "NO", "FrameReferenceDateTime": "20200101120000"}, 3),
        ("{SUVbw}g/ml", {}, 3),
    ],
)
def test_enhanced_pet_uses_real_world_value_mapping(tmp_path, unit, attributes, expected):
    series = SyntheticSeries("PT").write_multiframe(tmp_path / "pet", slopes=[7] * 6)
    dataset = pydicom.dcmread(series.files[0])
    del dataset.Units
    dataset.SOPClassUID = dataset.file_meta.MediaStorageSOPClassUID = pydicom.uid.EnhancedPETImageStorage
    dataset.RadiopharmaceuticalInformationSequence = [
        make_dataset(**TRACER_ATTRIBUTES | {"RadionuclideTotalDose": 280})
    ]
    dataset.update({"PatientWeight": 70, **attributes})
    dataset.SharedFunctionalGroupsSequence[0].RealWorldValueMappingSequence = [
        make_dataset(
            MeasurementUnitsCodeSequence=[make_dataset(CodeValue=code)],
            RealWorldValueSlope=3,
            RealWorldValueIntercept=0,
        )
        for code in ("{counts}", unit)
    ]
    dataset.save_as(series.files[0])
    np.testing.assert_allclose(read_channel_volume(tmp_path, "PET").array, series.pixels * expected, rtol=1e-4)
