"""Wraps a library's private functions, after checking that each is as its wrapper expects."""

import functools
import inspect
from collections.abc import Callable, Collection
from contextlib import ExitStack
from inspect import Parameter
from typing import Any, NamedTuple

from kernelcache.errors import NotRecognised

# The attribute in which a replacement names the origin that has put it there.
_MARK = "_wrapped_for"
_POSITIONAL = (Parameter.POSITIONAL_ONLY, Parameter.POSITIONAL_OR_KEYWORD)
# What a wrapper needs, to take a parameter of each kind that it does not name.
_TAKEN_BY: dict[object, set[object]] = {
    Parameter.POSITIONAL_ONLY: {Parameter.VAR_POSITIONAL},
    Parameter.VAR_POSITIONAL: {Parameter.VAR_POSITIONAL},
    Parameter.POSITIONAL_OR_KEYWORD: {Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD},
    Parameter.KEYWORD_ONLY: {Parameter.VAR_KEYWORD},
    Parameter.VAR_KEYWORD: {Parameter.VAR_KEYWORD},
}


class Seam(NamedTuple):
    """A function of a module or a class, and the wrapper that is to be called in its place."""

    owner: Any
    name: str
    wrapper: Callable[..., Any]
    # All the parameters that the function may have, where the wrapper does not name them.
    known: Collection[str] | None = None


def wrap_all(origin: str, library: str, seams: list[Seam]) -> None:
    """Puts every wrapper in place. It raises NotRecognised if one does not fit. If it raises, nothing changes."""
    for seam in seams:
        if not _fits(seam):
            name = f"{seam.owner.__name__.rpartition('.')[2]}.{seam.name}"
            raise NotRecognised(f"{name} of {library} is not recognised: {_misfit(seam)}")
    # An owner may refuse, as a compiled class does.
    with ExitStack() as undoing:
        for seam in seams:
            if getattr(_function_of(seam), _MARK, None) != origin:
                undoing.callback(_wrap(seam, origin))
        undoing.pop_all()


def _fits(seam: Seam) -> bool:
    """Whether the wrapper takes each call that the library's function does, and gives each name the same value."""
    _, *ours = inspect.signature(seam.wrapper).parameters.values()
    try:
        theirs = list(inspect.signature(_function_of(seam)).parameters.values())
    except (AttributeError, TypeError):
        return False
    except ValueError:
        # A compiled function has no signature, so it fits only a wrapper that names no parameter.
        return seam.known is None and bool(ours) and ours[0].kind == Parameter.VAR_POSITIONAL
    if seam.known is not None and any(each.name not in seam.known for each in theirs):
        return False
    kinds = {each.kind for each in ours}
    in_order = [each for each in ours if each.kind in _POSITIONAL]
    by_keyword = {each.name: each for each in ours if each.kind == each.KEYWORD_ONLY}
    if len(theirs) < len(in_order) or not all(map(_stands_for, in_order, theirs)):
        return False
    for other in theirs[len(in_order) :]:
        if other.name in by_keyword:
            if other.kind != other.KEYWORD_ONLY or not _stands_for(by_keyword.pop(other.name), other):
                return False
        elif not _TAKEN_BY[other.kind] <= kinds:
            return False
    return not by_keyword


def _misfit(seam: Seam) -> str:
    try:
        theirs, ours = _spelled(_function_of(seam), 0), _spelled(seam.wrapper, 1)
    except (AttributeError, TypeError, ValueError):
        return "there is no such function in Python"
    return f"it takes {theirs}, and its wrapper takes the function and then {ours}"


def _spelled(function: Callable[..., Any], skipped: int) -> str:
    parameters = list(inspect.signature(function).parameters.values())[skipped:]
    return str(inspect.Signature([each.replace(annotation=each.empty) for each in parameters]))


def _stands_for(ours: Parameter, theirs: Parameter) -> bool:
    is_alike = theirs.kind in _POSITIONAL if ours.kind in _POSITIONAL else theirs.kind == ours.kind
    has_its_name = ours.kind == ours.POSITIONAL_ONLY or ours.name == theirs.name
    return is_alike and has_its_name and repr(ours.default) == repr(theirs.default)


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
