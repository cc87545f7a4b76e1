"""Reading JSON files whole and writing files atomically, with errors that name the file."""

import json
import os
import tempfile
import uuid
from pathlib import Path
from typing import Any, TypeVar

import msgspec

T = TypeVar("T")
MIB = 2**20
_LARGEST_NUMBER = 1e30  # nothing real is larger, and no product of two such numbers overflows


class BadFileError(ValueError):
    """A file cannot be used; the message names it and the cause."""

    def __init__(self, path: Path, cause: str) -> None:
        super().__init__(f"{path}: {cause}")


def read_json_object(path: Path, max_bytes: int) -> dict[str, Any]:
    try:
        with path.open("rb") as file:
            content = file.read(max_bytes + 1)
    except OSError as error:
        raise BadFileError(path, f"cannot be read ({error.strerror})") from None
    if len(content) > max_bytes:
        raise BadFileError(path, f"is larger than the limit of {max_bytes // MIB} MiB")
    if not content.strip():
        raise BadFileError(path, "is empty")
    try:
        # Given bytes, json tells UTF-8, UTF-16 and their byte-order marks apart.
        document = json.loads(content)
    except (ValueError, RecursionError) as error:
        raise BadFileError(path, f"is not valid JSON ({error})") from None
    if not isinstance(document, dict):
        raise BadFileError(path, "does not hold a JSON object")
    return document


def check_format(path: Path, document: dict[str, Any], kind: str, newest: int) -> None:
    version = document.get("format")
    if version is None:
        raise BadFileError(path, f'is not a {kind}: it has no "format"')
    if type(version) is not int or version < 1:
        raise BadFileError(path, f'is not a {kind}: "format" is {version!r}')
    if version > newest:
        raise BadFileError(
            path, f"has format {version}, newer than this release reads ({newest}); upgrade pytest-mlx"
        )


def decode(path: Path, parsed: object, kind: type[T], strict: bool = True) -> T:
    """Return a part of a JSON file as a record. Unknown keys are ignored, since later releases add some."""
    try:
        _check_numbers(parsed)
        return msgspec.convert(parsed, kind, strict=strict)
    except (msgspec.ValidationError, ValueError, RecursionError) as error:
        raise BadFileError(path, f"is damaged: {error}") from None


def _check_numbers(value: object, name: str = "") -> None:
    """msgspec lets NaN and the infinities through."""
    if isinstance(value, dict):
        for key, item in value.items():
            _check_numbers(item, key)
    elif isinstance(value, list):
        for item in value:
            _check_numbers(item, name)
    elif isinstance(value, int | float) and not abs(value) < _LARGEST_NUMBER:
        raise ValueError(f'"{name:.40}" must be a finite number under 1e30, not {value!r:.40}')


def to_json(record: object) -> str:
    return json.dumps(record, allow_nan=False, default=_plain)


def _plain(value: Any) -> object:
    return sorted(value) if isinstance(value, frozenset) else vars(value)


def write_atomically(path: Path, text: str) -> None:
    """Write a file so that it is either whole or as it was."""
    path = path.resolve()  # a link stays a link
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{uuid.uuid4().hex}.tmp")
    try:
        with draft.open("xb") as file:
            file.write(text.encode(errors="backslashreplace"))
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def check_writable_file(path: Path) -> None:
    """Create the file's folder, and raise OSError now if writing it would fail later."""
    if path.exists() and not path.resolve().is_file():
        raise OSError(0, "it is a folder, a device or a pipe")
    if path.exists() and not os.access(path, os.W_OK):
        raise PermissionError(0, "it is read-only")
    check_writable_folder(path.resolve().parent)


def check_writable_folder(folder: Path) -> None:
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except FileExistsError:
        raise NotADirectoryError(0, f"{folder} is not a folder") from None
    with tempfile.TemporaryFile(dir=folder, buffering=0) as trial:
        trial.write(b"\n")  # a full disk still takes an empty file
