"""The folder of a timeline: the last one's result files, and hidden below them all that was measured."""

import hashlib
import json
from pathlib import Path

from pytest_mlx.files import write_atomically
from pytest_mlx.json_file import read_json_object
from pytest_mlx.paired.timeline import Measured
from pytest_mlx.results.codec import decode, encode
from pytest_mlx.results.result_file import MAX_FILE_BYTES, dump_run

NAME = ".mlx-timeline"


class TimelineFolder:
    def __init__(self, rootdir: Path, circumstances: object) -> None:
        """A commit is measured again unless the `circumstances`, as JSON, are the same. Raises OSError."""
        self.path = rootdir / NAME
        digest = hashlib.sha256(json.dumps(circumstances, sort_keys=True).encode()).hexdigest()[:16]
        self._measured = self.path / ".measured" / digest
        write_atomically(self.path / ".gitignore", "*\n")
        for file in self.path.glob("commit-*.json"):
            file.unlink()

    def load(self, commit: str) -> Measured | None:
        try:
            return decode(Measured, read_json_object(self._measured / f"{commit}.json", MAX_FILE_BYTES))
        except ValueError:  # missing or damaged
            return None

    def keep(self, measured: Measured) -> None:
        write_atomically(self._measured / f"{measured.run.commit}.json", json.dumps(measured, default=encode))

    def publish(self, measured: Measured) -> None:
        if measured.run.results:
            write_atomically(self.path / f"commit-{measured.run.commit}.json", dump_run(measured.run))
