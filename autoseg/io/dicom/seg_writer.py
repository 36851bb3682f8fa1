"""Writer for binary Segmentation (SEG) files. Frames are bit-packed from the cropped masks, to bound memory."""

import struct
from collections.abc import Iterable
from pathlib import Path

import numpy as np
from pydicom import Dataset
from pydicom.tag import Tag
from pydicom.uid import SegmentationStorage
from pydicom.valuerep import format_number_as_ds

from autoseg.core.names import is_target_volume
from autoseg.core.segmentation import Segmentation
from autoseg.io.dicom.checksum import CONTENT_DESCRIPTION, set_checksum
from autoseg.io.dicom.derived import (
    SOFTWARE_VERSION,
    Code,
    create_derived_instance,
    create_uid,
    encode_dataset,
    encode_element,
    encode_sequence_items,
    format_description,
    get_roi_color,
    make_code_sequence,
    make_dataset,
    make_image_reference,
    save_instance,
    set_encoded_sequence,
    truncate_text,
)
from autoseg.io.dicom.series import DicomSeries
from autoseg.io.dicom.writer_options import MAX_LONG_STRING_BYTES, WriterOptions

_ABNORMAL_STRUCTURE = Code("49755003", "SCT", "Morphologically Abnormal Structure")
_ANATOMICAL_STRUCTURE = Code("91723000", "SCT", "Anatomical Structure")
_MASS = Code("4147007", "SCT", "Mass")
_TISSUE = Code("85756007", "SCT", "Tissue")
_ARTIFICIAL_INTELLIGENCE = Code("123110", "DCM", "Artificial Intelligence")
_SEGMENTATION = Code("113076", "DCM", "Segmentation")
_SOURCE_IMAGE = Code("121322", "DCM", "Source image for image processing operation")
_INDEX_KEYWORD_BY_FUNCTIONAL_GROUP = {
    "SegmentIdentificationSequence": "ReferencedSegmentNumber",
    "PlanePositionSequence": "ImagePositionPatient",
}


def write_seg(path: Path, segmentation: Segmentation, series: DicomSeries, options: WriterOptions) -> str:
    """Write `segmentation`, which is on the grid of `series`, and return the SOPInstanceUID."""
    dataset = create_derived_instance(SegmentationStorage, "SEG", segmentation, series, options)
    rows, columns = series.grid.shape[1:]
    dimension_organization_uid = create_uid(options, series, "dimension organization")
    dimension_items = [
        make_dataset(
            DimensionOrganizationUID=dimension_organization_uid,
            FunctionalGroupPointer=Tag(group_keyword),
            DimensionIndexPointer=Tag(index_keyword),
        )
        for group_keyword, index_keyword in _INDEX_KEYWORD_BY_FUNCTIONAL_GROUP.items()
    ]
    referenced_instances = [
        make_dataset(ReferencedSOPClassUID=series.sop_class_uid, ReferencedSOPInstanceUID=uid)
        for uid in dict.fromkeys(image_slice.sop_instance_uid for image_slice in series.slices)
    ]
    dataset.update(
        make_dataset(
            ImageType=["DERIVED", "PRIMARY"],
            ContentDate=dataset.InstanceCreationDate,
            ContentTime=dataset.InstanceCreationTime,
            ContentLabel="AUTOSEG",
            ContentDescription=CONTENT_DESCRIPTION,
            ImageComments=format_description(dataset, options),
            ContentCreatorName="",
            ContentQualification="RESEARCH",
            SegmentationType="BINARY",
            SegmentsOverlap="UNDEFINED",
            SegmentSequence=[
                _make_segment_description(segment_number, name, options)
                for segment_number, name in enumerate(segmentation.masks, start=1)
            ],
            ReferencedSeriesSequence=[
                make_dataset(SeriesInstanceUID=series.uid, ReferencedInstanceSequence=referenced_instances)
            ],
            DimensionIndexSequence=dimension_items,
            DimensionOrganizationSequence=[make_dataset(DimensionOrganizationUID=dimension_organization_uid)],
            Rows=rows,
            Columns=columns,
            SamplesPerPixel=1,
            PhotometricInterpretation="MONOCHROME2",
            PixelRepresentation=0,
            BitsAllocated=1,
            BitsStored=1,
            HighBit=0,
            LossyImageCompression="01" if series.lossy_compression is not None else "00",
        )
    )
    dataset.update(make_dataset(**series.lossy_compression or {}))
    frames = [
        (segment_number, slice_index, mask.bbox[1:], slice_mask)
        for segment_number, mask in enumerate(segmentation.masks.values(), start=1)
        for slice_index, slice_mask in series.grid.get_mask_slices(mask)
    ] or [(1, 0, (slice(0, 0),) * 2, np.zeros((0, 0), dtype=bool))]  # NumberOfFrames must be >= 1
    _add_functional_groups(
        dataset, series, [(segment_number, slice_index) for segment_number, slice_index, *_ in frames]
    )
    packed_batches = []
    # Frames are not padded, so only a batch of 8 is byte-aligned for every frame size.
    for start in range(0, len(frames), 8):
        batch = frames[start : start + 8]
        pixels = np.zeros((len(batch), rows, columns), dtype=bool)
        for plane, (*_, bbox, slice_mask) in zip(pixels, batch, strict=True):
            plane[bbox] = slice_mask
        packed_batches.append(np.packbits(pixels, bitorder="little").tobytes())
    dataset.add_new("PixelData", "OB", b"".join(packed_batches))
    set_checksum(dataset, [dataset.PixelData])
    save_instance(path, dataset)
    return str(dataset.SOPInstanceUID)


def _make_segment_description(segment_number: int, name: str, options: WriterOptions) -> Dataset:
    is_target = is_target_volume(name)
    algorithm_name = truncate_text(options.model_name or "autoseg", MAX_LONG_STRING_BYTES)
    algorithm = make_dataset(
        AlgorithmFamilyCodeSequence=make_code_sequence(_ARTIFICIAL_INTELLIGENCE),
        AlgorithmName=algorithm_name,
        AlgorithmVersion=truncate_text(options.model_version or SOFTWARE_VERSION, MAX_LONG_STRING_BYTES),
    )
    segment = make_dataset(
        SegmentNumber=segment_number,
        SegmentLabel=options.get_roi_name(name),
        SegmentedPropertyCategoryCodeSequence=make_code_sequence(
            _ABNORMAL_STRUCTURE if is_target else _ANATOMICAL_STRUCTURE
        ),
        SegmentedPropertyTypeCodeSequence=make_code_sequence(_MASS if is_target else _TISSUE),
        SegmentAlgorithmType="AUTOMATIC",
        SegmentAlgorithmName=algorithm_name,
        SegmentationAlgorithmIdentificationSequence=[algorithm],
        RecommendedDisplayCIELabValue=_convert_to_cielab(get_roi_color(options, name)),
    )
    if description := options.roi_descriptions.get(name):
        segment.SegmentDescription = truncate_text(description)
    return segment


def _convert_to_cielab(rgb: list[int]) -> list[int]:
    """Return the 16-bit encoding of PS3.3 C.10.7.1.1."""
    from skimage.color import rgb2lab

    lab = (rgb2lab(np.array(rgb) / 255) + np.array([0, 128, 128])) / np.array([100, 255, 255])
    return np.rint(lab.clip(0, 1) * 0xFFFF).astype(int).tolist()


def _add_functional_groups(dataset: Dataset, series: DicomSeries, frames: list[tuple[int, int]]) -> None:
    """`frames` has the segment number and the slice index of each frame."""
    grid, first_slice = series.grid, series.slices[0]
    spacings = np.gradient(grid.slice_coordinates) * (grid.affine[:3, 0] @ first_slice.normal)

    def make_pixel_measures(slice_index: int) -> list[Dataset]:
        (spacing,) = _format_decimal_strings([spacings[slice_index]])
        return [
            make_dataset(
                PixelSpacing=_format_decimal_strings(grid.spacing[1:]),
                SliceThickness=spacing,
                SpacingBetweenSlices=spacing,
            )
        ]

    orientation = _format_decimal_strings(grid.directions[:, [2, 1]].T.ravel())
    shared_groups = make_dataset(PlaneOrientationSequence=[make_dataset(ImageOrientationPatient=orientation)])
    if grid.is_regular:
        shared_groups.PixelMeasuresSequence = make_pixel_measures(0)
    groups_by_slice = {}
    for position_index, slice_index in enumerate(sorted({slice_index for _, slice_index in frames}), start=1):
        source = make_image_reference(series, series.slices[slice_index])
        source.PurposeOfReferenceCodeSequence = make_code_sequence(_SOURCE_IMAGE)
        source.SpatialLocationsPreserved = "YES"
        derivation = make_dataset(
            SourceImageSequence=[source], DerivationCodeSequence=make_code_sequence(_SEGMENTATION)
        )
        plane_groups = make_dataset(
            PlanePositionSequence=[
                make_dataset(ImagePositionPatient=_format_decimal_strings(series.slices[slice_index].position))
            ]
        )
        if not grid.is_regular:
            plane_groups.PixelMeasuresSequence = make_pixel_measures(slice_index)
        groups_by_slice[slice_index] = (
            position_index,
            encode_dataset(make_dataset(DerivationImageSequence=[derivation])),
            encode_dataset(plane_groups),
        )

    def encode_frame_groups(segment_number: int, slice_index: int) -> bytes:
        position_index, derivation, plane_groups = groups_by_slice[slice_index]
        frame_content = encode_element("DimensionIndexValues", struct.pack("<II", segment_number, position_index))
        segment = encode_element("ReferencedSegmentNumber", struct.pack("<H", segment_number))
        return (
            derivation
            + encode_element("FrameContentSequence", encode_sequence_items([frame_content]))
            + plane_groups
            + encode_element("SegmentIdentificationSequence", encode_sequence_items([segment]))
        )

    dataset.NumberOfFrames = len(frames)
    dataset.SharedFunctionalGroupsSequence = [shared_groups]
    set_encoded_sequence(dataset, "PerFrameFunctionalGroupsSequence", (encode_frame_groups(*frame) for frame in frames))


def _format_decimal_strings(values: Iterable[float]) -> list[str]:
    return [format_number_as_ds(round(float(value), 9)) for value in values]
