"""The base class of validated, immutable records."""

from typing import Any, Self

from pydantic import BaseModel, ConfigDict, ValidationError

from autoseg.core.errors import InputError


class FrozenModel(BaseModel):
    """An immutable model that rejects unknown keys, so that a misspelled key is not silently ignored."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, defer_build=True)

    @classmethod
    def from_dict(cls, value: Any, source: object) -> Self:
        """Validate `value`, or raise an `InputError` that names `source` and each invalid key."""
        try:
            return cls.model_validate(value)
        except ValidationError as error:
            # pydantic also reports a list whose only item is invalid as too short, which is misleading.
            details = [detail for detail in error.errors() if detail["type"] != "too_short"] or error.errors()
            messages = [f"{'.'.join(map(str, detail['loc']))}: {detail['msg']}" for detail in details]
            raise InputError(f"{source} is invalid. {'; '.join(messages)}") from error

    def replace(self, **changes: Any) -> Self:
        """Return a validated copy with the fields in `changes` replaced."""
        return self.model_validate({**dict(self), **changes})
