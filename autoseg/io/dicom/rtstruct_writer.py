"""Writer for RT Structure Set (RTSTRUCT) files."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
from pydicom.uid import RTStructureSetStorage

from autoseg.core.names import infer_roi_type
from autoseg.core.segmentation import Crop, Segmentation
from autoseg.io.dicom.checksum import STRUCTURE_SET_LABEL, set_checksum
from autoseg.io.dicom.contours import extract_contours
from autoseg.io.dicom.derived import (
    create_derived_instance,
    encode_dataset,
    encode_element,
    format_description,
    format_model,
    get_roi_color,
    make_dataset,
    make_image_reference,
    save_instance,
    set_encoded_sequence,
    truncate_text,
)
from autoseg.io.dicom.series import DicomSeries
from autoseg.io.dicom.writer_options import MAX_LONG_STRING_BYTES, WriterOptions

_STUDY_SOP_CLASS_UID = "1.2.840.10008.3.1.2.3.1"


def write_rtstruct(path: Path, segmentation: Segmentation, series: DicomSeries, options: WriterOptions) -> str:
    """Write `segmentation`, which is on the grid of `series`, and return the SOPInstanceUID."""
    dataset = create_derived_instance(RTStructureSetStorage, "RTSTRUCT", segmentation, series, options)
    image_references = [make_image_reference(series, image_slice) for image_slice in series.slices]
    study = make_dataset(
        ReferencedSOPClassUID=_STUDY_SOP_CLASS_UID,
        ReferencedSOPInstanceUID=dataset.StudyInstanceUID,
        RTReferencedSeriesSequence=[make_dataset(SeriesInstanceUID=series.uid, ContourImageSequence=image_references)],
    )
    dataset.update(
        make_dataset(
            OperatorsName="",
            StructureSetLabel=STRUCTURE_SET_LABEL,
            StructureSetDescription=format_description(dataset, options),
            StructureSetDate=dataset.InstanceCreationDate,
            StructureSetTime=dataset.InstanceCreationTime,
            ApprovalStatus="UNAPPROVED",
            ReferencedFrameOfReferenceSequence=[
                make_dataset(FrameOfReferenceUID=series.frame_of_reference_uid, RTReferencedStudySequence=[study])
            ],
            StructureSetROISequence=[],
            ROIContourSequence=[],
            RTROIObservationsSequence=[],
        )
    )
    if options.superseded_uid:
        dataset.PredecessorStructureSetSequence = [
            make_dataset(ReferencedSOPClassUID=RTStructureSetStorage, ReferencedSOPInstanceUID=options.superseded_uid)
        ]
    encoded_references = [
        encode_dataset(make_dataset(ContourImageSequence=[reference])) for reference in image_references
    ]
    contour_values = []
    for roi_number, (name, mask) in enumerate(segmentation.masks.items(), start=1):
        dataset.StructureSetROISequence.append(
            make_dataset(
                ROINumber=roi_number,
                ReferencedFrameOfReferenceUID=series.frame_of_reference_uid,
                ROIName=options.get_roi_name(name),
                ROIGenerationAlgorithm="AUTOMATIC",
            )
        )
        if model := format_model(options):
            dataset.StructureSetROISequence[-1].ROIGenerationDescription = truncate_text(model, MAX_LONG_STRING_BYTES)
        if description := options.roi_descriptions.get(name):
            dataset.StructureSetROISequence[-1].ROIDescription = truncate_text(description)
        roi = make_dataset(ReferencedROINumber=roi_number, ROIDisplayColor=get_roi_color(options, name))
        if contours := list(_encode_contours(mask, series, encoded_references)):
            set_encoded_sequence(roi, "ContourSequence", (item for item, _ in contours))
            contour_values += [contour_data for _, contour_data in contours]
        dataset.ROIContourSequence.append(roi)
        dataset.RTROIObservationsSequence.append(
            make_dataset(
                ObservationNumber=roi_number,
                ReferencedROINumber=roi_number,
                RTROIInterpretedType=infer_roi_type(name),
                ROIInterpreter="",
            )
        )
    set_checksum(dataset, contour_values)
    save_instance(path, dataset)
    return str(dataset.SOPInstanceUID)


def _encode_contours(mask: Crop, series: DicomSeries, encoded_references: list[bytes]) -> Iterator[tuple[bytes, bytes]]:
    """Yield each item of ContourSequence with its ContourData value."""
    bbox_origin = np.array([axis_range.start for axis_range in mask.bbox[1:]])
    for slice_index, slice_mask in series.grid.get_mask_slices(mask):
        image_slice = series.slices[slice_index]
        for polygon in extract_contours(slice_mask):
            points = image_slice.position + (polygon + bbox_origin) @ image_slice.axes.T
            # Nine significant digits with sign, decimal point and exponent fit the 16-character limit of DS.
            contour_data = (b"%.9g\\" * points.size) % tuple(points.round(4).ravel().tolist())
            yield (
                encoded_references[slice_index]
                + encode_element("ContourGeometricType", b"CLOSED_PLANAR")
                + encode_element("NumberOfContourPoints", b"%d" % len(points))
                + encode_element("ContourData", contour_data[:-1]),
                contour_data[:-1],
            )
