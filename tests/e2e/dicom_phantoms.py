"""The phantoms as DICOM series."""

import numpy as np

from autoseg.io.phantoms import generate_phantom
from tests.io.dicom.builders import SyntheticSeries
from tests.support import make_geometry


def write_patient(directory, patient, seed, frame="1.2.3"):
    """Write a phantom as CT and PET series. Return the CT series and the reference labels."""
    ct, pet, labels = generate_phantom(seed, make_geometry((24, 32, 40), (4, 3, 3)))
    series_by_modality = {}
    for modality, volume, slope in (("CT", ct, 1), ("PT", pet, 0.001)):
        grid = volume.geometry
        series = SyntheticSeries(
            modality,
            patient,
            frame,
            spacing=tuple(grid.spacing[1:]),
            size=grid.shape[1:],
            heights=tuple(np.arange(grid.shape[0]) * grid.spacing[0]),
            origin=tuple(grid.affine[:3, 3]),
        )
        series.pixels = np.rint(volume.array / slope).astype(np.int16)
        series_by_modality[modality] = series.write(
            directory / patient / modality, RescaleSlope=slope, RescaleIntercept=0
        )
    return series_by_modality["CT"], labels
