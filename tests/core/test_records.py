import pytest

from autoseg.core.errors import InputError
from autoseg.core.records import FrozenModel


class SampleRecord(FrozenModel):
    text: str
    sizes: tuple[float, ...] = ()


def test_replace_validates_copy():
    assert SampleRecord(text="a", sizes=(1,)).replace(text="b") == SampleRecord(text="b", sizes=(1,))
    with pytest.raises(ValueError, match="finite"):
        SampleRecord(text="a").replace(sizes=[float("nan")])


def test_validation_error_names_source_and_key():
    with pytest.raises(InputError, match=r"sample\.json is invalid\. sizes\.0: "):
        SampleRecord.from_dict({"text": "a", "sizes": ["large"]}, "sample.json")
