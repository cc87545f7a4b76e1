"""Reading JSON files as people really save them, with errors that name the file."""

import json
from pathlib import Path
from typing import Any, NoReturn

MIB = 2**20


class BadFileError(ValueError):
    """A file cannot be used; the message names it and the cause."""

    def __init__(self, path: Path, cause: str) -> None:
        super().__init__(f"{path}: {cause}")


def read_json_object(path: Path, max_bytes: int) -> dict[str, Any]:
    try:
        with path.open("rb") as file:
            # A pipe has no size, so the read is bounded too.
            too_large = path.stat().st_size > max_bytes
            content = b"" if too_large else file.read(max_bytes + 1)
    except OSError as error:
        raise BadFileError(path, f"cannot be read ({error.strerror})") from None
    if too_large or len(content) > max_bytes:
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
    def refuse(cause: str) -> NoReturn:
        raise BadFileError(path, cause)

    version = document.get("format")
    if version is None:
        refuse(f'is not a {kind}: it has no "format"')
    if type(version) is not int or version < 1:
        refuse(f'is not a {kind}: "format" is {version!r}')
    if version > newest:
        refuse(f"has format {version}, newer than this release reads ({newest}); upgrade pytest-mlx")
