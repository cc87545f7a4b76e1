"""Which benchmark of which test this is: its id, and its parameters as people read them."""

import enum
import numbers
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace

import mlx.core as mx
import pytest

_MAX_LABEL = 40
_ADDRESS = re.compile(r" at 0x[0-9a-f]+")


@dataclass(frozen=True)
class Case:
    item: pytest.Item
    id: str
    test: str  # the id without parameters, which the cases of one sweep share
    parameters: Mapping[str, object] = field(default_factory=dict)
    labels: dict[str, str] = field(default_factory=dict)  # the same, as short text

    @classmethod
    def of(cls, item: pytest.Item) -> "Case":
        if not hasattr(item, "callspec"):
            return cls(item, item.nodeid, item.nodeid)
        parameters, own_id = item.callspec.params, item.callspec.id
        test = item.nodeid.removesuffix(f"[{own_id}]")
        return cls(item, item.nodeid, test, parameters, _labels(parameters, own_id))

    def named(self, name: str) -> "Case":
        return replace(self, id=f"{self.id}::{name}", test=f"{self.test}::{name}")

    def subtest(self, parameters: Mapping[str, object], rewrite: Callable[[str], str]) -> "Case":
        """`rewrite` comes before a label is cut short, after which it could not recognise a path."""
        labels = {name: rewrite(_text(one) or _repr(one))[:_MAX_LABEL] for name, one in parameters.items()}
        part = ",".join(text if name == "msg" else f"{name}={text}" for name, text in labels.items())
        return replace(
            self,
            id=f"{self.id}::{part or 'subtest'}",
            parameters={**self.parameters, **parameters},
            labels=self.labels | labels,
        )

    def repeated(self, count: int) -> "Case":
        """Tell apart subtests that read alike, such as those of two lambdas."""
        return replace(self, id=f"{self.id}#{count}", labels=self.labels | {"repeat": f"#{count}"})


def _labels(parameters: Mapping[str, object], own_id: str) -> dict[str, str]:
    """A value with no short text goes by its part of the id: pytest's `config0`, or what the user chose."""
    texts = {name: text for name, value in parameters.items() if 0 < len(text := _text(value)) <= _MAX_LABEL}
    numbered = {name: part for part in own_id.split("-") if (name := part.rstrip("0123456789")) in parameters}
    explained = {*texts.values(), *numbered.values()}
    rest = "-".join(part for part in own_id.split("-") if part not in explained) or own_id
    return {name: texts.get(name) or numbered.get(name) or rest[:_MAX_LABEL] for name in parameters}


def _repr(value: object) -> str:
    if isinstance(value, set | frozenset):  # its order differs between processes
        return "{" + ", ".join(sorted(map(_repr, value))) + "}"
    return str(getattr(value, "__name__", None) or _ADDRESS.sub("", repr(value)))


def _text(value: object, nested: bool = False) -> str:
    """Empty if the value has no text that is the same in every run."""
    if isinstance(value, enum.Enum):
        return value.name
    if isinstance(value, str | numbers.Number | None):
        return str(value)
    if isinstance(value, mx.Dtype):
        return str(value).rpartition(".")[2]
    if isinstance(value, mx.Device):
        return _text(value.type)
    if isinstance(value, list | tuple):
        if value and all(type(one) is int for one in value):
            return "x".join(map(str, value))  # a shape
        parts = ["" if nested else _text(one, nested=True) for one in value]
        return f"({' '.join(parts)})" if all(parts) else ""
    if isinstance(value, mx.array):
        return f"{_text(value.dtype)}[{'x'.join(map(str, value.shape))}]"
    name = getattr(value, "__name__", None) or getattr(value, "name", None)  # the latter: NumPy's dtypes
    return name if isinstance(name, str) and name != "<lambda>" else ""
