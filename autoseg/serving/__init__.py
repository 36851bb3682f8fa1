"""The DICOM node: receives series, segments them and sends the results. Requires the extra `node`."""
