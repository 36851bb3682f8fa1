"""DICOM series, structure sets and spatial registrations. pydicom is imported only once a DICOM file is found."""
