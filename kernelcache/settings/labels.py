"""What a run is called: its job's name and its labels, as people type them."""

import re
from collections.abc import Iterator, Mapping

from kernelcache.errors import ArgumentError
from kernelcache.support.units import encodable, tidy

MAX_JOB_LENGTH = 200
MAX_LABELS, MAX_KEY_LENGTH, MAX_VALUE_LENGTH = 16, 100, 200
_MAX_TEXT = 8192
_EXAMPLE = "write labels like team=vision,env=prod"
# A value ends at a comma, a semicolon or the line's end, or at the spaces before another key.
_LABEL = r"""(?x)
    (?P<key>[^=,;\n]*+) = (?: [ \t]++ (?![\w./-]++=) )?+
    (?P<value> "[^"\n]*+" | '[^'\n]*+' | [^,;\n]*? )
    (?: [ \t\r]*+ (?:[,;\n]|\Z) | [ \t]++ (?=[\w./-]++[ \t]*+=) )
"""


def parse_job(value: object) -> str:
    """Reads a job's name."""
    if (name := tidy(value)) in ("", "--") or len(name) > MAX_JOB_LENGTH:
        raise ArgumentError(f"a job's name has from 1 to {MAX_JOB_LENGTH} characters")
    return encodable(name)


def parse_labels(value: object) -> dict[str, str]:
    """Reads labels such as `team=vision,env=prod`, or a table of them. Keys come back in lower case.

    A label with no value is left out, since that is what `team=$TEAM` comes to where the variable is not set.
    """
    labels: dict[str, str] = {}
    for key, text in value.items() if isinstance(value, Mapping) else _pairs_in(tidy(value)):
        key, text = _checked(key, text)
        if text and labels.setdefault(key, text) != text:
            raise ArgumentError(f"the label {key} is given twice, with different values")
        if len(labels) > MAX_LABELS:
            raise ArgumentError(f"it is over the limit of {MAX_LABELS} labels")
    return labels


def _pairs_in(text: str) -> Iterator[tuple[str, str]]:
    if len(text) > _MAX_TEXT:
        raise ArgumentError(f"it is over the limit of {_MAX_TEXT:,} characters")
    while text := text.lstrip(",; \t\r\n"):
        if not (match := re.match(_LABEL, text)):
            word = re.split(r"[,;\r\n]", text)[0]
            raise ArgumentError(f"{word[:50]!r} has no = and value; {_EXAMPLE}")
        yield match["key"], match["value"]
        text = text[match.end() :]


def _checked(given_key: object, given_text: object) -> tuple[str, str]:
    key, text = tidy(given_key).lower(), encodable(tidy(given_text))
    if not re.fullmatch(r"\w[\w./-]*", key):
        raise ArgumentError(f"{key[:50]!r} is not a label's key, which has letters, digits and . / - _; {_EXAMPLE}")
    if len(key) > MAX_KEY_LENGTH:
        raise ArgumentError(f"a label's key is over the limit of {MAX_KEY_LENGTH} characters")
    if len(text) > MAX_VALUE_LENGTH:
        raise ArgumentError(f"the value of the label {key} is over the limit of {MAX_VALUE_LENGTH} characters")
    if not text.isprintable():
        raise ArgumentError(f"the value of the label {key} has a character that cannot be printed")
    return key, text
