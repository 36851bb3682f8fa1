"""Removes patient data from the messages of lower layers, which quote series descriptions and patient IDs."""

import logging
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from pydicom import Dataset

_PLACEHOLDER = "[redacted]"
_IDENTIFIER_KEYWORDS = ("PatientID", "PatientName", "PatientBirthDate", "OtherPatientIDs", "AccessionNumber")
# Free text, in which operators may type a name.
_DESCRIPTION_KEYWORDS = ("SeriesDescription", "ProtocolName", "StructureSetLabel", "StructureSetName")
# Shorter values, such as a middle initial or the ID 1, identify nobody and would garble counts and words.
_MIN_IDENTIFIER_LENGTH = 2


class Redactor:
    def __init__(self, headers: Iterable[Dataset] = ()) -> None:
        self._patterns: set[str] = set()
        for header in headers:
            self.add_header(header)

    def add_header(self, header: Dataset) -> None:
        values = [str(header.get(keyword) or "").strip() for keyword in _IDENTIFIER_KEYWORDS]
        values += re.split(r"[\^=, ]", str(header.get("PatientName") or ""))
        self._patterns |= {
            rf"(?<![^\W_]){re.escape(value)}(?![^\W_])" for value in values if len(value) >= _MIN_IDENTIFIER_LENGTH
        }
        descriptions = filter(None, map(header.get, _DESCRIPTION_KEYWORDS))
        self._patterns |= {f'(?<=")(?<!channel "){re.escape(str(text))}(?=")' for text in descriptions}

    def redact_text(self, text: str) -> str:
        if not self._patterns:
            return text
        return re.sub("|".join(sorted(self._patterns, key=len, reverse=True)), _PLACEHOLDER, text, flags=re.IGNORECASE)

    @contextmanager
    def redact_logs(self) -> Iterator[None]:
        """Redact every record that the lower layers create in this context, whichever handlers are installed."""
        create_record = logging.getLogRecordFactory()

        def create_redacted_record(*arguments: object, **options: object) -> logging.LogRecord:
            record = create_record(*arguments, **options)
            if not record.name.startswith("autoseg.serving"):
                record.msg, record.args = self.redact_text(record.getMessage()), ()
            return record

        logging.setLogRecordFactory(create_redacted_record)
        try:
            yield
        finally:
            logging.setLogRecordFactory(create_record)
