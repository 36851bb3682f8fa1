import pickle

import pytest

from autoseg.core.errors import CaseError, InputError, InputErrorGroup, attribute_errors_to_case, raise_input_errors
from autoseg.core.parallel import map_cases


def raise_case_error(case):
    with attribute_errors_to_case(case, "missing_channel"):
        raise InputError("PET is missing.")


def test_case_name_with_colon_is_preserved():
    with pytest.raises(CaseError) as exception_info:
        raise_case_error("pt1: visit 2")
    error = exception_info.value
    assert (error.case, error.code, error.message) == ("pt1: visit 2", "missing_channel", "PET is missing.")
    assert str(error) == "pt1: visit 2: PET is missing."


def test_nested_attribution_names_case_once():
    with pytest.raises(CaseError, match=r"^pt1: PET is missing\.$"), attribute_errors_to_case("pt1"):
        raise_case_error("pt1")


def test_errors_can_be_pickled():
    group = InputErrorGroup([CaseError("pt1", "code", "first"), CaseError("pt2", "code", "second")])
    assert pickle.loads(pickle.dumps(group)).errors == group.errors


def test_single_error_is_raised_without_group():
    raise_input_errors([])
    with pytest.raises(CaseError):
        raise_input_errors([CaseError("pt1", "code", "message")])


def test_map_cases_collects_case_errors_without_tracebacks():
    with pytest.raises(InputErrorGroup, match=r"^3 errors:\nprevious\npt1: PET") as exception_info:
        map_cases(raise_case_error, ["pt1", "pt2"], "Checking", ["previous"])
    _, *case_errors = exception_info.value.errors
    assert [error.case for error in case_errors] == ["pt1", "pt2"]
    assert [(error.__traceback__, error.__cause__) for error in case_errors] == [(None, None)] * 2
