"""Errors that the command line prints without a traceback, and the limits on input size."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

# Larger inputs are rejected before allocation. A whole-body CT of 512 x 512 x 2000 has about a quarter of MAX_VOXELS.
MAX_VOXELS = 2_000_000_000
MAX_CHANNELS = 64
MAX_STRUCTURES = 1000


class AutosegError(Exception):
    """An operation failed. The message states the cause."""


class InputError(AutosegError):
    """The input or the call is invalid. The message names the file, the cause and the remedy."""

    code = "invalid_input"


class CaseError(InputError):
    """An input error in one case. Read its attributes; `str()` is for output only.

    Attributes:
        case: The case name.
        code: A snake_case identifier of the error type.
        message: The cause and the remedy, without the case name.
    """

    def __init__(self, case: str, code: str, message: str) -> None:
        super().__init__(case, code, message)
        self.case, self.code, self.message = case, code, message

    def __str__(self) -> str:
        return f"{self.case}: {self.message}"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, CaseError) and self.args == other.args

    def __hash__(self) -> int:
        return hash(self.args)


class InputErrorGroup(InputError):
    """Several input errors that are reported together."""

    def __init__(self, errors: Sequence[InputError]) -> None:
        self.errors = tuple(errors)
        super().__init__(self.errors)

    def __str__(self) -> str:
        return "\n".join([f"{len(self.errors)} errors:", *map(str, self.errors)])


class StoppedError(AutosegError):
    """Training received a stop request and saved a checkpoint."""


def format_name_list(names: Sequence[str], max_count: int = 3) -> str:
    text = ", ".join(names[:max_count])
    return f"{text} and {len(names) - max_count} more" if len(names) > max_count else text


def raise_input_errors(errors: Sequence[InputError | str]) -> None:
    """Raise a single error as it is and several as an `InputErrorGroup`. Return if `errors` is empty."""
    exceptions = [InputError(error) if isinstance(error, str) else error for error in errors]
    if len(exceptions) == 1:
        raise exceptions[0]
    if exceptions:
        raise InputErrorGroup(exceptions)


@contextmanager
def attribute_errors_to_case(case: str, code: str | None = None) -> Iterator[None]:
    """Re-raise an `InputError` as a `CaseError` of `case`. `code` defaults to that of the original error."""
    try:
        yield
    except InputError as error:
        if isinstance(error, CaseError) and error.case == case:
            raise
        raise CaseError(case, code or error.code, str(error)) from error


def check_voxel_count(shape: Sequence[int], description: str) -> None:
    if math.prod(int(size) for size in shape) > MAX_VOXELS:
        raise InputError(
            f"{description} would have {' x '.join(map(str, shape))} voxels, past the limit of {MAX_VOXELS:,}. "
            "Check the size and spacing in the header, or crop the image."
        )
