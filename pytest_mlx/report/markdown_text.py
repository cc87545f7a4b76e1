"""Users' text in GitHub's Markdown, where it must stay text."""

import html
import re

from pytest_mlx.report.formatting import one_line

_SYNTAX = re.compile(r"[\\`*_\[\]|~$]|:(?=//)|(?<=www)\.")
# GitHub finds mentions and issue numbers after it has read the Markdown, so no escape hides them.
_REFERENCE = re.compile(r"(?<=@)(?=\w)|(?<=#)(?=\d)")
_ZERO_WIDTH_SPACE = "\u200b"


def escape(text: str) -> str:
    return _escape_syntax(_REFERENCE.sub(_ZERO_WIDTH_SPACE, one_line(text)))


def prose(text: str) -> str:
    """Return several lines as one paragraph, with their line breaks."""
    return "<br>".join(escape(line.strip()) for line in text.splitlines() if line.strip())


def code(text: str) -> str:
    """Return it as code, of which GitHub makes no link, mention or emoji."""
    line = one_line(text)
    return f"`{line}`" if re.fullmatch(r"[^`<>&\\]+", line) else f"<code>{_escape_syntax(line)}</code>"


def code_cell(text: str) -> str:
    return code(text).replace("|", r"\|")


def _escape_syntax(line: str) -> str:
    return _SYNTAX.sub(lambda found: f"&#{ord(found[0])};", html.escape(line, quote=False))
