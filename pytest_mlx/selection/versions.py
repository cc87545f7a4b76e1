"""Version specifiers, such as ">=26.2", for macOS and MLX."""

import re

from packaging.specifiers import InvalidSpecifier, SpecifierSet
from packaging.version import InvalidVersion, Version

from pytest_mlx.selection.specs import MAX_SPEC_LENGTH


def parse_specifier(spec: object) -> SpecifierSet:
    """As in pip. Raises ValueError."""
    if not isinstance(spec, str):
        raise ValueError(f'a version specifier is text such as ">=26.2", not {spec!r:.40}')
    if len(spec) > MAX_SPEC_LENGTH:
        raise ValueError(f"a specifier has at most {MAX_SPEC_LENGTH} characters, not {len(spec)}")
    text = spec.strip()
    if re.fullmatch(r"[0-9]+(\.[0-9]+)*", text):
        raise ValueError(f'"{text}" is ambiguous: write ">={text}" or "=={text}.*"')
    try:
        if specifier := SpecifierSet(text):
            return specifier
    except InvalidSpecifier:
        pass
    raise ValueError(f'{text!r:.40} is not a version specifier such as ">=26.2", "==15.*" or ">=0.31,<0.33"')


def satisfies(version: str | None, specifier: SpecifierSet) -> bool:
    """An unknown version satisfies nothing. A build from source, like 0.33.0.dev1, counts as its release."""
    try:
        return version is not None and specifier.contains(Version(version).base_version)
    except InvalidVersion:
        return False
