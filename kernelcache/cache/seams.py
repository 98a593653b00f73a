"""Wraps a library's private functions, after checking that each is as its wrapper expects."""

import functools
import inspect
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any, NamedTuple

from kernelcache.errors import NotRecognised

# The attribute in which a replacement names the origin that has put it there.
_MARK = "_wrapped_for"


class Seam(NamedTuple):
    """A function of a module or a class, and the wrapper that is to be called in its place."""

    owner: Any
    name: str
    wrapper: Callable[..., Any]


def wrap_all(origin: str, library: str, seams: list[Seam]) -> None:
    """Puts every wrapper in place. It raises NotRecognised if one does not fit. If it raises, nothing changes."""
    for seam in seams:
        if not _fits(seam):
            raise NotRecognised(f"{seam.owner.__name__.rpartition('.')[2]}.{seam.name} of {library} is not recognised")
    # An owner may refuse, as a compiled class does.
    with ExitStack() as undoing:
        for seam in seams:
            if getattr(_function_of(seam), _MARK, None) != origin:
                undoing.callback(_wrap(seam, origin))
        undoing.pop_all()


def _fits(seam: Seam) -> bool:
    try:
        theirs = list(inspect.signature(_function_of(seam)).parameters)
    except (AttributeError, TypeError, ValueError):
        return False
    _, *ours = inspect.signature(seam.wrapper).parameters.values()
    named = [each for each in ours if each.kind in (each.POSITIONAL_ONLY, each.POSITIONAL_OR_KEYWORD)]
    takes_more = any(each.kind == each.VAR_POSITIONAL for each in ours)
    if len(theirs) < len(named) or (len(theirs) > len(named) and not takes_more):
        return False
    return all(each.kind == each.POSITIONAL_ONLY or each.name == name for each, name in zip(named, theirs))


def _function_of(seam: Seam) -> Any:
    found = inspect.getattr_static(seam.owner, seam.name)
    return found.__func__ if isinstance(found, staticmethod | classmethod) else found


def _wrap(seam: Seam, origin: str) -> Callable[[], None]:
    """Puts a wrapper in place, and returns what takes it away again."""
    is_inherited = seam.name not in vars(seam.owner)
    found, original = inspect.getattr_static(seam.owner, seam.name), _function_of(seam)

    @functools.wraps(original)
    def replacement(*arguments: Any, **options: Any) -> Any:
        return seam.wrapper(original, *arguments, **options)

    setattr(replacement, _MARK, origin)
    is_described = isinstance(found, staticmethod | classmethod)
    setattr(seam.owner, seam.name, type(found)(replacement) if is_described else replacement)
    return lambda: delattr(seam.owner, seam.name) if is_inherited else setattr(seam.owner, seam.name, found)
