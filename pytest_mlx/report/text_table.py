"""A table as lines of text."""

from collections import Counter

Columns = dict[str, list[str]]  # the cells under each heading
_GAP = "  "
_LEAST_NAME_WIDTH = 16


def lay_out(names: Columns, figures: Columns, remarks: Columns, width: int | None) -> list[str]:
    """Return the headings' line, then the rows. Figures are aligned right, and empty columns left out.

    To fit `width`, the first column of names is shortened, but never so that two read alike.
    """
    parts = ((names, str.ljust), (figures, str.rjust), (remarks, str.ljust))
    columns = [
        ([heading, *cells], pad) for part, pad in parts for heading, cells in part.items() if any(cells)
    ]
    widths = [max(map(len, cells)) for cells, _ in columns]
    if width is not None:
        room = width - sum(widths[1:]) - len(_GAP) * len(widths)
        widths[0] = min(widths[0], max(room, _LEAST_NAME_WIDTH))
        columns[0] = _shortened(columns[0][0], widths[0]), columns[0][1]
    padded = [[pad(cell, one) for cell in cells] for (cells, pad), one in zip(columns, widths, strict=True)]
    return [(_GAP + _GAP.join(row)).rstrip() for row in zip(*padded, strict=True)]


def _shortened(names: list[str], width: int) -> list[str]:
    """A test's name ends with what is most its own."""
    short = {name: name if len(name) <= width else "..." + name[3 - width :] for name in names}
    uses = Counter(short.values())
    return [short[name] if uses[short[name]] == 1 else name for name in names]
