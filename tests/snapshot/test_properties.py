"""Seeded properties of digests and of copied caches."""

import functools
import io
import pickle

from hypothesis import given
from hypothesis import strategies as st

from perfkit.snapshot.pickling import Pickler
from perfkit.snapshot.survey import Survey

SCALARS = st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text() | st.binary()
VALUES = st.recursive(
    SCALARS,
    lambda inner: st.lists(inner) | st.tuples(inner) | st.dictionaries(st.text(), inner) | st.sets(st.text()),
    max_leaves=8,
)
KEYS = st.integers(0, 3) | st.text("ab", max_size=1) | st.tuples(st.integers(0, 1))
CALLS = st.lists(
    st.tuples(st.lists(KEYS, max_size=2), st.dictionaries(st.sampled_from("xy"), KEYS)), max_size=6
)


def copy_of(value):
    Pickler(stream := io.BytesIO(), True, {}).dump(value)
    return pickle.loads(stream.getvalue())


def digest_of(value):
    return Survey(with_caches=True).digest_of(value)[0]


@given(VALUES, VALUES)
def test_a_copy_has_the_same_digest_and_another_value_has_another(first, second):
    assert digest_of(copy_of(first)) == digest_of(first)
    assert first == second or digest_of(first) != digest_of(second)


@given(CALLS, st.sampled_from([None, 1, 4]), st.booleans())
def test_a_copied_cache_answers_as_the_original_does(calls, size, is_typed):
    count = [0]

    @functools.lru_cache(size, is_typed)
    def numbered(*arguments, **keywords):
        count[0] += 1
        return count[0], arguments, keywords

    for arguments, keywords in calls:
        numbered(*arguments, **keywords)
    copy = copy_of(numbered)
    for arguments, keywords in reversed(calls):
        assert copy(*arguments, **keywords) == numbered(*arguments, **keywords)
