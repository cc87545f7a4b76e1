"""Finding the history that pytest would use from here."""

from pathlib import Path

from pytest_mlx.options import DEFAULT_HISTORY


def default_history() -> Path:
    """The project's mlx_history, or else .mlx-bench in its rootdir."""
    import pytest

    from pytest_mlx.running.rootdir import find_setup

    try:
        rootdir, inifile, settings = find_setup(Path.cwd(), [])
    except pytest.UsageError as error:
        raise ValueError(str(error)) from None
    named = settings.get("mlx_history")
    named = str(getattr(named, "value", named) or "").strip()  # pytest 9 wraps each value
    return inifile.parent / Path(named).expanduser() if named and inifile else rootdir / DEFAULT_HISTORY
