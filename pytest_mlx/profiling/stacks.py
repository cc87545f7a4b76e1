"""Where a call into MLX was made: its chain of source lines, and the nn.Module that was running."""

import re
from types import CodeType, FrameType
from typing import NamedTuple

from mlx.nn.layers.base import Module

from pytest_mlx.counting.sites import find_site, is_passed_over, site_at
from pytest_mlx.counting.work import Site

_INDEX = re.compile(r"(?<![^.])\d+(?![^.])")


class Place(NamedTuple):
    sites: tuple[Site, ...]  # the outermost first
    module: str


class Locator:
    def __init__(self, boundary: CodeType) -> None:
        """Frames from `boundary` outwards are not the benchmark's."""
        self._boundary = boundary
        self._is_module_method: dict[CodeType, bool] = {}
        self._paths: dict[int, tuple[Module, dict[int, str]]] = {}  # by root, held to keep its id

    def __call__(self, innermost: FrameType) -> Place:
        sites, modules = [], []
        frame: FrameType | None = innermost
        while frame and (code := frame.f_code) is not self._boundary:
            if not is_passed_over(code.co_filename):
                sites.append(site_at(code.co_filename, frame.f_lineno, code.co_qualname))
            if (module := self._module_of(frame)) is not None:
                modules.append(module)
            frame = frame.f_back
        path = self._path(modules[-1], modules[0]) if modules else ""
        return Place(tuple(reversed(sites)) or (find_site(innermost),), path)

    def _module_of(self, frame: FrameType) -> Module | None:
        # Before Python 3.13, reading f_locals makes the frame hold its arrays longer. So read few.
        code = frame.f_code
        if not self._is_module_method.get(code, code.co_varnames[:1] == ("self",)):
            return None
        module = frame.f_locals.get("self")
        self._is_module_method[code] = isinstance(module, Module)
        return module if isinstance(module, Module) else None

    def _path(self, root: Module, module: Module) -> str:
        """Return a path like "layers.*.mlp", in which repeated layers are one."""
        if id(root) not in self._paths:
            self._paths[id(root)] = (
                root,
                {id(part): _INDEX.sub("*", name) for name, part in root.named_modules()},
            )
        return self._paths[id(root)][1].get(id(module)) or type(module).__name__
