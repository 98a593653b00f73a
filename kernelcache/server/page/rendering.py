"""Fills the page's templates. Every value is escaped, and its control characters are written out."""

import re
import time
from typing import Any

import jinja2
from markupsafe import Markup

from kernelcache.server.page.hit_rate import PERIODS, format_rate
from kernelcache.server.page.query import link
from kernelcache.support.log import printable
from kernelcache.support.units import counted, format_age, format_seconds, format_size
from kernelcache.workflows.launches import compiling_of, status_of

# Of one text. `kernelcache show` prints all.
_MAX_TEXT = 500_000
_MAX_LINE = 200


def render(template: str, values: dict[str, Any]) -> str:
    """Returns a template's HTML."""
    return _templates.get_template(template).render(values)


def _visible(value: object) -> object:
    """Is applied to all that a template prints, so that no terminal escape or change of direction gets through."""
    return printable(value) if isinstance(value, str) and not isinstance(value, Markup) else value


def _line(text: str, length: int = _MAX_LINE) -> str:
    return text if len(text) <= length else f"{text[:length]}..."


def _lines(text: str) -> Markup:
    lines = [printable(line.expandtabs(4)) for line in re.split(r"\r?\n", text[:_MAX_TEXT].rstrip("\r\n"))]
    return Markup("\n").join([*lines, "... (cut here)"] if len(text) > _MAX_TEXT else lines)


_templates = jinja2.Environment(
    loader=jinja2.PackageLoader("kernelcache.server"),
    autoescape=True,
    finalize=_visible,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
_templates.globals |= {
    "link": link,
    "rate": format_rate,
    "periods": PERIODS,
    "status_of": status_of,
    "compiling_of": compiling_of,
}
_templates.filters |= {
    "line": _line,
    "lines": _lines,
    "number": "{:,}".format,
    "size": format_size,
    "seconds": lambda seconds: format_seconds(seconds) if seconds else "0 s",
    "counted": counted,
    "age": lambda moment: format_age(time.time() - moment),
    "date": lambda moment: time.strftime("%Y-%m-%d %H:%M:%S UTC", time.gmtime(min(max(moment, 0), 1e11))),
}
