import collections
import dataclasses
import itertools
import types

import mlx.core as mx
import pytest
from mlx import nn

from pytest_mlx.measure import generators
from pytest_mlx.measure.generators import drain
from pytest_mlx.measure.graph import pending_operations
from pytest_mlx.measure.reach import find_arrays

Pair = collections.namedtuple("Pair", "first second")


@dataclasses.dataclass(frozen=True)
class Frozen:
    value: object


class Slotted:
    __slots__ = ("__private", "unset")

    def __init__(self, value):
        self.__private = value


class WithProperty:
    def __init__(self, value):
        self.value = value

    @property
    def trap(self):
        raise AssertionError("a property was run")


def module_holding(array):
    module = nn.Module()
    module._hidden = array
    return module


@pytest.mark.parametrize(
    "wrap",
    [
        lambda x: x,
        lambda x: ("text", [{"key": (None, x)}]),
        lambda x: Pair(1, x),
        lambda x: collections.deque([x]),
        lambda x: types.MappingProxyType({"key": x}),
        lambda x: types.SimpleNamespace(value=x),
        lambda x: {"key": x}.values(),
        lambda x: {"key": x}.items(),
        Frozen,
        Slotted,
        WithProperty,
        module_holding,
    ],
)
def test_an_array_is_found_in_any_holder(wrap):
    array = mx.ones(3)
    assert [id(one) for one in find_arrays(wrap(array))] == [id(array)]


def test_cycles_and_deep_nesting_end():
    root = nested = []
    for _ in range(5000):
        nested.append([root])
        nested = nested[-1]
    nested.append(mx.ones(1))
    assert len(find_arrays(root)) == 1


@pytest.mark.parametrize(
    ("make", "expected"),
    [
        (lambda g: g, [0, 1]),
        (lambda g: (7, g), (7, [0, 1])),
        (lambda g: Pair(g, 7), Pair([0, 1], 7)),
        (lambda g: {"key": [g]}, {"key": [[0, 1]]}),
        (lambda g: (one for one in [g]), [[0, 1]]),
        (Frozen, Frozen([0, 1])),
    ],
)
def test_generators_become_lists(make, expected):
    drained = drain(make(index for index in range(2)))
    assert (drained, type(drained)) == (expected, type(expected))


def test_a_value_without_generators_is_returned_as_it_is():
    value = {"key": (mx.ones(1), [Frozen(2)])}
    assert drain(value) is value


def test_an_endless_generator_is_refused(monkeypatch):
    monkeypatch.setattr(generators, "MAX_GENERATED_ITEMS", 100)
    with pytest.raises(ValueError, match="over 100 items"):
        drain(itertools.count())


def test_pending_operations_counts_only_what_has_not_run():
    one = mx.ones(4)
    mx.eval(one)
    total = one + one + one
    assert pending_operations([total]) == 2
    mx.eval(total)
    assert pending_operations([total]) == 0


def test_a_tree_with_parent_links_is_searched_to_its_end():
    root = {"children": []}
    root["children"] += [{"parent": root, "children": [mx.ones(1)]} for _ in range(50)]
    assert drain(root) is root
    assert len(find_arrays(root)) == 50
    found = drain([root, iter("ab")])
    assert found[1] == ["a", "b"]
    assert list(map(id, find_arrays(found))) == list(map(id, find_arrays(root)))
