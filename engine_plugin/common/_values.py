"""Sizes, numbers, words and paths as users write them. Each is read whole, or refused by name."""

import logging
import os
import re
import reprlib
from decimal import Decimal
from pathlib import Path
from typing import Any

import pydantic

_log = logging.getLogger("tpfuse")

LONGEST_NUMBER = 64  # characters, with the unit
# Much of the world writes sixty-four thousand as 64.000.
DOTTED_THOUSANDS = re.compile(r"[1-9]\d{0,2}\.\d{3}")

_COMMA_THOUSANDS = re.compile(r"[1-9]\d{0,2}(,\d{3})+")
_SIZE = re.compile(
    r"\+?(?P<number>(\d+([_,]\d+)*(\.\d*)?|\.\d+)(e[-+]?\d\d?)?)\s*"
    r"((?P<prefix>[kmgtpe])(?P<binary>i)?)?(?P<unit>b|bytes?|bit)?",
    re.IGNORECASE,
)
_SWITCH_WORDS = {"none", "null", "true", "false", "yes", "no", "on", "off"}
_VARIABLE = re.compile(r"^\$[A-Za-z_]\w*$|\$\{\w+\}")
_WHOLE_NUMBER = pydantic.TypeAdapter(int)

_repr = reprlib.Repr()
_repr.maxstring, _repr.maxlevel = 200, 2


def shown(value: object) -> str:
    """A `repr` that is short enough for a message, however large the value."""
    return _repr.repr(value)


def word(value: Any) -> Any:
    """One of a fixed set of words may be written in any case."""
    return value.strip().lower() if isinstance(value, str) and len(value) <= LONGEST_NUMBER else value


def number(value: Any) -> Any:
    """pydantic would take true for 1, also from NumPy and torch."""
    if isinstance(value, bool) or str(getattr(value, "dtype", "")).endswith("bool"):
        raise ValueError(f"expected a number, not {shown(value)}")
    return value


def seconds(value: Any) -> Any:
    """A number, which may be followed by `s`."""
    if isinstance(value, str) and (match := re.fullmatch(r"([\d.]+) ?s", value)):
        return match[1]
    return number(value)


def byte_size(value: Any) -> int:
    """A count of bytes, or a number and a unit. With a unit, a part of a byte is rounded down."""
    if isinstance(value, str):
        return _bytes_in(value)
    try:
        size = _WHOLE_NUMBER.validate_python(number(value))
    except ValueError:
        size = -1
    if size < 0:
        raise _not_a_size(value)
    return size


def _bytes_in(text: str) -> int:
    match = _SIZE.fullmatch(text.strip()) if len(text) <= LONGEST_NUMBER else None
    if match is None:
        raise _not_a_size(text)
    digits, prefix, unit = match["number"], match["prefix"], match["unit"]
    if ("," in digits and (prefix or not _COMMA_THOUSANDS.fullmatch(digits))) or (
        not prefix and DOTTED_THOUSANDS.fullmatch(digits)
    ):
        raise ValueError(
            f"{text!r} is ambiguous; write a size with no mark between thousands, such as 65536 or 1.5 MiB"
        )
    scale: int = (1024 if match["binary"] else 1000) ** ("kmgtpe".index(prefix.lower()) + 1) if prefix else 1
    numerator, denominator = Decimal(digits.replace(",", "")).as_integer_ratio()
    size, rest = divmod(numerator * scale, denominator * (8 if word(unit) == "bit" else 1))
    if rest and not (prefix and size):
        raise ValueError(f"{text!r} is not a whole number of bytes")
    if prefix and (not (unit or match["binary"]) or (prefix.isupper() and unit == "b")):
        # Docker and vLLM read 64M in powers of 1024, and 64Mb could be bits. Stored files expect this value.
        _log.warning("tpfuse reads the size %r as %d bytes; write a unit such as MB or MiB", text, size)
    return size


def _not_a_size(value: object) -> ValueError:
    return ValueError(f"{shown(value)} is not a size such as 65536, 256 KiB or 1.5 MB")


def expanded_path(value: str | os.PathLike[str]) -> Path:
    """A path with `~` and `~user` expanded, since no shell has seen a file's text or `--flag=~/name`."""
    text = os.fspath(value)
    if not text.strip() or "\0" in text:
        raise ValueError(f"{shown(text)} is not a path")
    expanded = os.path.expanduser(text)
    if expanded.startswith("~") and not os.path.lexists(Path(text).parts[0]):
        raise ValueError(f"{shown(text)} starts with the home folder of an unknown user")
    return Path(expanded)


def path_option(value: Any) -> Any:
    """Refuse text that is meant as a switch or a variable, and would name a folder instead."""
    if not isinstance(value, str | os.PathLike):
        return value
    if isinstance(value, str) and word(value) in _SWITCH_WORDS:
        raise ValueError(f"expected a path, not {value!r}; leave it out, or write ./{value} for that name")
    path = expanded_path(value)
    for index, part in enumerate(path.parts):
        if (variable := _VARIABLE.search(part)) and not os.path.lexists(Path(*path.parts[: index + 1])):
            raise ValueError(f"{shown(str(path))} holds {variable[0]}, and variables are not expanded")
    # Path drops the ./ of ./off and ./~, and an engine's workers read the options again.
    return path.absolute() if word(str(path)) in _SWITCH_WORDS or str(path).startswith("~") else path
