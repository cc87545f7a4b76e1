"""Writing a file so that it is either whole or as it was."""

import os
import tempfile
import uuid
from pathlib import Path


def encode(text: str) -> bytes:
    return text.encode("utf-8", errors="backslashreplace")


def write_atomically(path: Path, text: str) -> None:
    content = encode(text)
    if is_stream(path):
        with path.open("ab") as stream:
            stream.write(content)
        return
    path = path.resolve()  # a link stays a link
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{uuid.uuid4().hex}.tmp")
    try:
        with draft.open("xb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def check_writable_file(path: Path) -> None:
    """Create the file's folder, and raise OSError now if writing it would fail later."""
    if path.is_dir():
        raise IsADirectoryError(0, "it is a folder")
    if path.exists() and not os.access(path, os.W_OK):
        raise PermissionError(0, "it is read-only")
    if not is_stream(path):
        check_writable_folder(path.resolve().parent)


def check_writable_folder(folder: Path) -> None:
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except FileExistsError:
        raise NotADirectoryError(0, f"{folder} is not a folder") from None
    with tempfile.TemporaryFile(dir=folder, buffering=0) as trial:
        trial.write(b"\n")  # a full disk still takes an empty file


def is_stream(path: Path) -> bool:
    """A device or a pipe, such as /dev/stdout, must be written to and never replaced."""
    return str(path) in ("/dev/stdout", "/dev/stderr") or (
        path.exists() and not path.is_file() and not path.is_dir()
    )
