"""`field=` gives the transform one part of each sample."""

import collections
import collections.abc

import pytest

from ringloader import CachedDataset, ThreadedDataset

Pair = collections.namedtuple("Pair", "first second")
pytestmark = pytest.mark.parametrize("kind", [CachedDataset, ThreadedDataset])


class Row(collections.abc.MutableMapping):
    """`copy.copy` gives one that has the same dict."""

    def __init__(self, **fields):
        self._fields = fields

    def __getitem__(self, key):
        return self._fields[key]

    def __setitem__(self, key, value):
        self._fields[key] = value

    def __delitem__(self, key):
        del self._fields[key]

    def __iter__(self):
        return iter(self._fields)

    def __len__(self):
        return len(self._fields)


@pytest.mark.parametrize(
    ("sample", "field", "expected"),
    [
        ((1, 2), 0, ("1", 2)),
        ([1, 2], -1, [1, "2"]),
        (Pair(1, 2), 1, Pair(1, "2")),
        ({"x": 1, "y": 2}, "x", {"x": "1", "y": 2}),
        (collections.UserDict(x=1), "x", collections.UserDict(x="1")),
        (Row(x=1), "x", Row(x="1")),
    ],
)
def test_only_the_field_is_transformed_and_the_dataset_keeps_its_own(kind, sample, field, expected):
    wrapper = kind([sample], str, field=field)
    for got in wrapper[0], wrapper[0], *wrapper.__getitems__([0, 0]):
        assert (got, type(got)) == (expected, type(expected))
    assert isinstance(sample[field], int)


def test_a_field_that_is_not_there_is_named(kind):
    with pytest.raises(ValueError, match=r"field=2 .* 2 parts"):
        list(kind([(1, 2)], str, field=2))
    with pytest.raises(ValueError, match=r"field='image' .*\['img'\]"):
        kind([{"img": 1}], str, field="image")[0]
    with pytest.raises(TypeError, match="not str"):
        kind(["ab"], str, field=0)[0]
    with pytest.raises(TypeError, match="field must be"):
        kind([], str, field=[0])
