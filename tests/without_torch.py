"""A plugin, for `-p`, under which torch seems not to be installed.

mlx-lm imports torch if it is there. Every later garbage collection then takes twice as long, and each
measurement makes several.
"""

import sys
from importlib.machinery import PathFinder


class WithoutTorch(PathFinder):
    @classmethod
    def find_spec(cls, fullname, path=None, target=None):
        return None if fullname == "torch" else super().find_spec(fullname, path, target)


sys.meta_path[sys.meta_path.index(PathFinder)] = WithoutTorch
