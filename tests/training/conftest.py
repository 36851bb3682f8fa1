from functools import partial

import pytest

from tests.training.cases import write_case


@pytest.fixture
def make_case(tmp_path):
    return partial(write_case, tmp_path)
