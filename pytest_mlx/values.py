"""Percentages, rates and sizes as people type them."""

import math
import re

_SIZE = re.compile(r"(.+?)\s*(?:([kmgt])(i?))?(?:b|bytes?)?", re.IGNORECASE)


def parse_number(value: object) -> float:
    """A finite number that is not negative."""
    try:
        # str() lets NumPy's numbers in and keeps True out.
        number = float(str(value))
    except ValueError:
        raise ValueError(f"{value!r:.40} is not a number") from None
    if not 0 <= number < math.inf:
        raise ValueError(f"{value!r:.40} must be a finite number, and not negative")
    return number


def parse_positive(value: object) -> float:
    number = parse_number(value)
    if not number:
        raise ValueError("must be more than 0")
    return number


def parse_whole(value: object) -> int:
    number = parse_positive(value)
    if not number.is_integer():
        raise ValueError(f"{value!r:.40} is not a whole number")
    return int(number)


def parse_percent(value: object) -> float:
    """5, "2.5" or "5%", as a fraction."""
    text = str(value).strip()
    try:
        number = parse_number(text.removesuffix("%"))
    except ValueError:
        raise ValueError(f'{value!r:.40} is not a percentage such as 5, 2.5 or "5%"') from None
    if 0 < number < 1 and not text.endswith("%"):
        raise ValueError(f'{text} is ambiguous: write "{number * 100:g}%" or "{number:g}%"')
    return number / 100


def parse_share(value: object) -> float:
    if (share := parse_percent(value)) > 1:
        raise ValueError(f"{value!r:.40} is more than 100%")
    return share


def parse_bandwidth(value: object) -> float:
    return parse_positive(re.sub(r"(?i)\s*gb/?s\s*$", "", str(value)))


def parse_size(value: object) -> int:
    """Bytes, from a number or a text such as "512MB" (decimal) or "2 GiB" (binary)."""
    match = _SIZE.fullmatch(str(value).strip())
    try:
        number = parse_number(match[1] if match else value)
    except ValueError:
        raise ValueError(f'{value!r:.40} is not a size such as 1048576, "512MB" or "2GiB"') from None
    if match and match[2]:
        number *= (1024 if match[3] else 1000) ** ("kmgt".index(match[2].lower()) + 1)
    return round(parse_number(number))


def parse_choice(value: object, choices: tuple[str, ...]) -> str:
    if (choice := str(value).strip().lower()) not in choices:
        raise ValueError(f"{value!r:.40} is not one of {', '.join(choices)}")
    return choice
