"""Tells a plain object from any other, and reads and copies one without running any code of its class."""

import abc
import contextlib
import typing
from functools import lru_cache
from types import MemberDescriptorType, MethodType, SimpleNamespace
from typing import Any

from kernelcache.jitting.state.authors import author_of_class, is_watched, native_base

_PLAIN_BASES = (object, SimpleNamespace, abc.ABC, typing.Generic, typing.Protocol)


class Identity:
    """A key that is equal only for one and the same object."""

    __slots__ = ("value",)

    def __init__(self, value: Any) -> None:
        self.value = value

    def __hash__(self) -> int:
        return id(self.value)

    def __eq__(self, other: object) -> bool:
        return type(other) is Identity and other.value is self.value

    def __repr__(self) -> str:
        return f"<{type(self.value).__name__} at {id(self.value):#x}>"


def is_plain(value: Any) -> bool:
    """Whether an object is no more than its class and its attributes, so that a copy can stand in for it.

    A method that is bound to such an object counts as one.
    """
    kind: Any = type(value.__self__ if type(value) is MethodType else value)
    return _is_plain_class(kind)


def attributes_of(value: Any) -> dict[str, Any]:
    """Returns the attributes of a plain object. The dict may be the object's own."""
    kind: Any = type(value)
    if kind is MethodType:
        return {"__func__": value.__func__, "__self__": value.__self__}
    own: dict[str, Any] = object.__getattribute__(value, "__dict__") if kind.__dictoffset__ else {}
    if slots := _slots_of(kind):
        own = dict(own)
        for name, slot in slots.items():
            with contextlib.suppress(AttributeError):
                own[name] = slot.__get__(value)
    return own


def blank(kind: type) -> Any:
    """Returns an instance of a plain class that has no attributes yet."""
    base: Any = native_base(kind)
    return base.__new__(kind)


def fill(value: Any, attributes: dict[str, Any]) -> None:
    """Gives attributes to a `blank` object, even if it is frozen."""
    kind: Any = type(value)
    slots = _slots_of(kind)
    for name, each in attributes.items():
        if name in slots:
            slots[name].__set__(value, each)
        else:
            object.__getattribute__(value, "__dict__")[name] = each


@lru_cache(1024)
def _is_plain_class(kind: type) -> bool:
    # The finalizer of a copy would release what the original still uses.
    if kind in (object, abc.ABC) or native_base(kind) not in _PLAIN_BASES or hasattr(kind, "__del__"):
        return False
    return all(each in _PLAIN_BASES or is_watched(author_of_class(each)) for each in kind.__mro__)


@lru_cache(1024)
def _slots_of(kind: type) -> dict[str, MemberDescriptorType]:
    members = [pair for each in reversed(kind.__mro__) for pair in vars(each).items()]
    return {name: slot for name, slot in members if type(slot) is MemberDescriptorType and name != "__dict__"}
