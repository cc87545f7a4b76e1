"""Finding out whether a benchmark that a commit has borrowed calls any code of that commit."""

import functools
import sys
import threading
from collections.abc import Iterable
from pathlib import Path
from types import FrameType

from pytest_mlx.paired.layout import is_within

_MEASURING = str(Path(__file__).parents[1] / "measure")


class OwnCodeWatch:
    """A profile function that ends itself at the first such call, so that it usually costs nothing."""

    def __init__(self, tree: Path, borrowed: Iterable[Path]) -> None:
        self._tree, self._borrowed = tree, set(borrowed)
        self._is_own = functools.cache(self._is_own_file)
        self._watching = False

    def start(self) -> None:
        if self._borrowed and sys.getprofile() is None:
            self._watching = True
            threading.setprofile(self._see)
            sys.setprofile(self._see)

    def stop(self) -> bool:
        """Return whether it has watched in vain."""
        in_vain, self._watching = self._watching, False
        if threading.getprofile() == self._see:
            threading.setprofile(None)
        if sys.getprofile() == self._see:
            sys.setprofile(None)
        return in_vain

    def _see(self, frame: FrameType, event: str, _: object) -> None:
        if not self._watching or (
            event == "call" and self._is_own(frame.f_code.co_filename) and _is_timed(frame)
        ):
            self.stop()

    def _is_own_file(self, name: str) -> bool:
        file = Path(name)
        return file.is_relative_to(self._tree) and not is_within(file.relative_to(self._tree), self._borrowed)


def _is_timed(frame: FrameType | None) -> bool:
    """Tell the benchmark's calls from those that build its inputs. Another thread's may be either."""
    while frame and not frame.f_code.co_filename.startswith(_MEASURING):
        frame = frame.f_back
    return frame is not None or threading.current_thread() is not threading.main_thread()
