"""Finding out whether a benchmark that a commit has borrowed runs the code of that commit."""

import functools
import inspect
import sys
import threading
from collections.abc import Iterable
from pathlib import Path
from types import FrameType

from pytest_mlx.paired.layout import is_within

_MEASURING = str(Path(__file__).parents[1] / "measure")


class OwnCodeWatch:
    """A profile function that ends itself at the first call of that code, so it usually costs nothing."""

    def __init__(self, tree: Path, borrowed: Iterable[Path], replaced: Iterable[str]) -> None:
        self._tree, self._borrowed, self._replaced = tree, set(borrowed), replaced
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

    def replaced_modules(self) -> tuple[str, ...]:
        """Return the loaded files that stand in for the commit's own version, and may be its library."""
        modules = list(sys.modules.values()) if self._replaced else []
        loaded = [inspect.getattr_static(module, "__file__", None) for module in modules]
        return tuple(name for name in self._replaced if str(self._tree / name) in loaded)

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
