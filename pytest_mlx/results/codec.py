"""Frozen dataclasses from parsed JSON, checked against their annotations."""

import dataclasses
import functools
import sys
import types
import typing
from collections.abc import Callable
from typing import Any, TypeVar

T = TypeVar("T")
_Decoder = Callable[[Any], Any]
_WANTED = {str: "text", bool: "true or false", dict: "an object", list: "a list"}


def decode(kind: type[T], value: object) -> T:
    """Unknown keys are ignored, since later releases may add some. Raises ValueError."""
    decoded: T = _decoder(typing.cast(Any, kind))(value)
    return decoded


def encode(value: Any) -> object:
    """The `default` of json.dumps for what decode() reads."""
    return sorted(value) if isinstance(value, frozenset) else vars(value)


@functools.cache
def _decoder(kind: Any) -> _Decoder:
    origin, parts = typing.get_origin(kind), typing.get_args(kind)
    if dataclasses.is_dataclass(kind):
        return _record_decoder(kind)
    if origin is types.UnionType:
        return _decoder(parts[0])  # the other is None, which never gets here
    if hasattr(kind, "_fields"):
        return _row_decoder(kind)
    if origin in (tuple, frozenset):
        item = _decoder(parts[0])
        return lambda value: origin(map(item, _expect(list, value)))
    if origin is dict:
        entry = _decoder(parts[1])
        return lambda value: {key: entry(one) for key, one in _expect(dict, value).items() if one is not None}
    if kind is float:
        return _number
    if kind is int:
        return lambda value: int(_number(value))
    return functools.partial(_expect, kind)


def _row_decoder(kind: Any) -> _Decoder:
    """A named tuple is stored as a list, to whose end later releases may add."""
    decoders = [_decoder(one) for one in typing.get_type_hints(kind).values()]

    def decode_row(value: Any) -> object:
        if len(_expect(list, value)) < len(decoders):
            raise ValueError(f"must have {len(decoders)} items, not {value!r:.40}")
        return kind(*(decoder(item) for decoder, item in zip(decoders, value, strict=False)))

    return decode_row


def _record_decoder(kind: Any) -> _Decoder:
    fields = dataclasses.fields(kind)
    decoders = {
        field.name: functools.partial(decode, kind) if isinstance(field.type, str) else _decoder(field.type)
        for field in fields
    }
    required = [field for field in fields if field.default is field.default_factory is dataclasses.MISSING]
    nullable = {field.name: None for field in required if isinstance(field.type, types.UnionType)}

    def decode_record(value: object) -> object:
        known: dict[str, object] = dict(nullable)
        for name, item in _expect(dict, value).items():
            if item is not None and name in decoders:
                try:
                    known[name] = decoders[name](item)
                except ValueError as error:
                    raise ValueError(f'"{name}": {error}') from None
        for field in required:
            if field.name not in known:
                raise ValueError(f'"{field.name}" is missing')
        return kind(**known)

    return decode_record


def _expect(kind: type, value: object) -> Any:
    if type(value) is not kind:
        raise ValueError(f"must be {_WANTED[kind]}, not {value!r:.40}")
    return value


def _number(value: Any) -> Any:
    if type(value) not in (float, int) or not abs(value) <= sys.float_info.max:
        raise ValueError(f"must be a finite number, not {value!r:.40}")
    return value
