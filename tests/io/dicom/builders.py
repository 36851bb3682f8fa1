"""Synthetic DICOM files and a reference rasterizer. They use only pydicom, so they are independent of autoseg."""

from dataclasses import dataclass, field

import numpy as np
import pydicom
from pydicom import Dataset, FileMetaDataset, uid

SOP_CLASS_UIDS = {
    "CT": uid.CTImageStorage,
    "MR": uid.MRImageStorage,
    "PT": uid.PositronEmissionTomographyImageStorage,
}
AXIAL = (1, 0, 0, 0, 1, 0)
ORIENTATIONS = {
    "axial": AXIAL,
    "prone": (-1, 0, 0, 0, -1, 0),
    "feet first": (-1, 0, 0, 0, 1, 0),
    "sagittal": (0, 1, 0, 0, 0, -1),
    "oblique": (2 / 3, 2 / 3, -1 / 3, -1 / 3, 2 / 3, 2 / 3),
}
TILTED = (1, 0, 0, 0, 0.96, -0.28)


def make_dataset(**values):
    dataset = Dataset()
    for keyword, value in values.items():
        if value is not None:
            setattr(dataset, keyword, value)
    return dataset


def format_decimals(values):
    return [f"{value:.9g}" for value in np.ravel(values)]


def save_dicom_file(path, dataset):
    dataset.file_meta = FileMetaDataset()
    dataset.file_meta.TransferSyntaxUID = uid.ExplicitVRLittleEndian
    path.parent.mkdir(parents=True, exist_ok=True)
    dataset.save_as(path, enforce_file_format=True)
    return path


def edit_dicom_file(path, **values):
    dataset = pydicom.dcmread(path)
    dataset.update(make_dataset(**values))
    dataset.save_as(path)


@dataclass
class SyntheticSeries:
    """A series to write. `heights` are slice offsets in mm along `direction` (default: the slice normal)."""

    modality: str = "CT"
    patient: str = "P1"
    frame: str = "1.2.3"
    orientation: tuple = AXIAL
    spacing: tuple = (1.0, 1.0)
    size: tuple = (12, 14)
    heights: tuple = (0, 2, 4, 6, 8, 10)
    origin: tuple = (-7.3, -5.1, 20.7)
    direction: tuple | None = None
    series_uid: str = field(default_factory=uid.generate_uid)

    def __post_init__(self):
        self.pixels = np.random.default_rng(0).integers(0, 1000, self.shape).astype(np.int16)

    @property
    def shape(self):
        return (len(self.heights), *self.size)

    def get_world_points(self, slices, rows, columns):
        row_direction, column_direction = np.reshape(self.orientation, (2, 3))
        direction = np.cross(row_direction, column_direction) if self.direction is None else self.direction
        return (
            np.array(self.origin)
            + np.multiply.outer(np.take(self.heights, slices), direction)
            + np.multiply.outer(rows, column_direction) * self.spacing[0]
            + np.multiply.outer(columns, row_direction) * self.spacing[1]
        )

    def get_voxel_centers(self):
        return self.get_world_points(*np.indices(self.shape))

    def make_header(self, **values):
        defaults = dict(  # noqa: C408
            SOPClassUID=SOP_CLASS_UIDS[self.modality],
            SOPInstanceUID=uid.generate_uid(),
            Modality=self.modality,
            PatientID=self.patient,
            PatientName="Phantom^Acrylic",
            PatientBirthDate="19000102",
            StudyInstanceUID=f"{self.frame}.1",
            StudyID="1",
            StudyDate="20200101",
            StudyTime="100000",
            SeriesInstanceUID=self.series_uid,
            FrameOfReferenceUID=self.frame,
        )
        return make_dataset(**defaults | values)

    def make_image(self, pixels, **values):
        defaults = dict(  # noqa: C408
            ImageType=["ORIGINAL", "PRIMARY", "AXIAL"],
            Rows=self.size[0],
            Columns=self.size[1],
            SamplesPerPixel=1,
            PhotometricInterpretation="MONOCHROME2",
            BitsAllocated=16,
            BitsStored=16,
            HighBit=15,
            PixelRepresentation=1,
            Units="GML" if self.modality == "PT" else None,
        )
        dataset = self.make_header(**defaults | values)
        dataset.add_new("PixelData", "OW", pixels.tobytes())
        return dataset

    def write(self, directory, **values):
        """`values` may be functions of the slice index. File names have no extension and are not in slice order."""
        self.files = []
        for index, pixels in enumerate(self.pixels):
            attributes = {
                "InstanceNumber": index + 1,
                "ImagePositionPatient": format_decimals(self.get_world_points(index, 0, 0)),
                "ImageOrientationPatient": format_decimals(self.orientation),
                "PixelSpacing": format_decimals(self.spacing),
                "SliceThickness": 2,
            } | {keyword: value(index) if callable(value) else value for keyword, value in values.items()}
            name = f"{self.series_uid[-8:].replace('.', '')}_{index * 7919 % 1009}"
            self.files.append(save_dicom_file(directory / name, self.make_image(pixels, **attributes)))
        return self

    def write_multiframe(self, path, slopes):
        order = np.random.default_rng(1).permutation(len(self.heights))
        shared_groups = make_dataset(
            PlaneOrientationSequence=[make_dataset(ImageOrientationPatient=format_decimals(self.orientation))],
            PixelMeasuresSequence=[make_dataset(PixelSpacing=format_decimals(self.spacing), SliceThickness=2)],
        )
        frames = [
            make_dataset(
                PlanePositionSequence=[
                    make_dataset(ImagePositionPatient=format_decimals(self.get_world_points(index, 0, 0)))
                ],
                PixelValueTransformationSequence=[make_dataset(RescaleSlope=slopes[index], RescaleIntercept=-5)],
            )
            for index in order
        ]
        dataset = self.make_image(
            self.pixels[order],
            SOPClassUID=uid.EnhancedCTImageStorage,
            NumberOfFrames=len(order),
            SharedFunctionalGroupsSequence=[shared_groups],
            PerFrameFunctionalGroupsSequence=frames,
        )
        self.files = [save_dicom_file(path, dataset)]
        return self

    def make_image_references(self):
        return [
            make_dataset(ReferencedSOPClassUID=image.SOPClassUID, ReferencedSOPInstanceUID=image.SOPInstanceUID)
            for image in map(pydicom.dcmread, self.files)
        ]

    def make_polygon(self, index, points):
        rows, columns = np.transpose(points)
        return self.get_world_points(np.full(len(rows), index), rows, columns)

    def make_rectangle(self, index, top=2, left=3, bottom=6, right=9):
        """A contour around `[index, top:bottom, left:right]`."""
        return self.make_polygon(index, np.array([[top, left], [top, right], [bottom, right], [bottom, left]]) - 0.5)

    def write_rtstruct(self, path, rois, series_uid=None, contour_type="CLOSED_PLANAR", **values):
        """`rois` maps names to contours in mm, as a dict or as pairs. ReferencedSOPInstanceUID is always stale."""
        rois = list(rois.items() if isinstance(rois, dict) else rois)

        def make_contour_item(points):
            return make_dataset(
                ContourImageSequence=[make_dataset(ReferencedSOPInstanceUID="1.9.9")],
                ContourGeometricType="POINT" if len(points) == 1 else contour_type,
                NumberOfContourPoints=len(points),
                ContourData=format_decimals(points),
            )

        study = make_dataset(
            RTReferencedSeriesSequence=[
                make_dataset(SeriesInstanceUID=self.series_uid if series_uid is None else series_uid)
            ]
        )
        dataset = self.make_header(
            SOPClassUID=uid.RTStructureSetStorage,
            SpecificCharacterSet="ISO_IR 192",
            Modality="RTSTRUCT",
            SeriesInstanceUID=uid.generate_uid(),
            ReferencedFrameOfReferenceSequence=[
                make_dataset(FrameOfReferenceUID=self.frame, RTReferencedStudySequence=[study])
            ],
            StructureSetROISequence=[
                make_dataset(ROINumber=roi_number, ROIName=name, ReferencedFrameOfReferenceUID=self.frame)
                for roi_number, (name, _) in enumerate(rois, start=5)
            ],
            ROIContourSequence=[
                make_dataset(
                    ReferencedROINumber=roi_number, ContourSequence=list(map(make_contour_item, contours)) or None
                )
                for roi_number, (_, contours) in enumerate(rois, start=5)
            ][::-1],
        )
        dataset.update(make_dataset(**values))
        return save_dicom_file(path, dataset)

    def write_registration(self, path, source, *matrices, items=()):
        """`matrices`, applied in order, transform points of `source` to this series' frame of reference.

        `items` are further pairs of a series and its matrix, which list the images of the series.
        """

        def make_registration_item(frame, frame_matrices):
            sequence = [
                make_dataset(FrameOfReferenceTransformationMatrix=format_decimals(matrix)) for matrix in frame_matrices
            ]
            return make_dataset(
                FrameOfReferenceUID=frame, MatrixRegistrationSequence=[make_dataset(MatrixSequence=sequence)]
            )

        registration_items = [
            make_registration_item(self.frame, [np.eye(4)]),
            *([make_registration_item(source.frame, matrices)] if source else []),
        ]
        for series, matrix in items:
            registration_items.append(make_registration_item(series.frame, [matrix]))
            registration_items[-1].ReferencedImageSequence = series.make_image_references()
        dataset = self.make_header(
            SOPClassUID=uid.SpatialRegistrationStorage, Modality="REG", RegistrationSequence=registration_items
        )
        return save_dicom_file(path, dataset)


def make_translation(x, y, z):
    matrix = np.eye(4)
    matrix[:3, 3] = x, y, z
    return matrix


def rasterize_rtstruct(path, series, combine=np.logical_xor):
    """Rasterize each ROI on the slices of `series` by the winding number at each voxel center."""
    dataset = pydicom.dcmread(path)
    names = {roi.ROINumber: roi.ROIName for roi in dataset.StructureSetROISequence}
    centers = series.get_voxel_centers()
    normal = np.cross(series.orientation[:3], series.orientation[3:])
    masks = {}
    for roi in dataset.ROIContourSequence:
        mask = masks[names[roi.ReferencedROINumber]] = np.zeros(series.shape, dtype=bool)
        for contour in roi.get("ContourSequence", ()):
            points = np.array(contour.ContourData, dtype=float).reshape(contour.NumberOfContourPoints, 3)
            (index,) = np.flatnonzero(np.abs((centers[:, :1, 0] - points) @ normal).max(axis=1) < 1e-3)
            rays = points - centers[index][:, :, None]
            next_rays = np.roll(rays, -1, axis=2)
            angles = np.arctan2(np.cross(rays, next_rays) @ normal, (rays * next_rays).sum(axis=-1))
            mask[index] = combine(mask[index], np.abs(angles.sum(axis=-1)) > np.pi)
    return masks
