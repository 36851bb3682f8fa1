from hypothesis import given
from hypothesis import strategies as st
from scipy.cluster import hierarchy

from autoseg.core.disjoint_set import DisjointSet


@given(st.lists(st.tuples(st.integers(0, 9), st.integers(0, 9)), max_size=12))
def test_subsets_equal_those_of_scipy(pairs):
    actual, expected = DisjointSet(range(10)), hierarchy.DisjointSet(range(10))
    for pair in pairs:
        actual.merge(*pair)
        expected.merge(*pair)
    assert actual.subsets() == expected.subsets()
