"""The exceptions that kernelcache raises on purpose."""

from enum import StrEnum
from typing import Any


class KernelCacheError(Exception):
    """Base of every kernelcache error."""


class ArgumentError(KernelCacheError, ValueError):
    """A setting, target, key or array that kernelcache cannot use."""


class TraceError(KernelCacheError):
    """A jitted function did something that cannot become a kernel."""


class CompileError(KernelCacheError):
    """The compiler is missing, or refused the source. `log` is what it printed."""

    def __init__(self, message: str, log: str = "") -> None:
        super().__init__(f"{message}\n{log}".rstrip())
        self.log = log


class Cause(StrEnum):
    """The kinds of reason not to cache a compile. A run's report gives one with each bypass and retrace."""

    # No key can cover all that may change the result.
    UNKNOWN_INPUT = "unknown_input"
    # An input changed while it was compiled.
    CHANGED_INPUT = "changed_input"
    # The adapter does not handle this way of compiling.
    UNSUPPORTED = "unsupported"
    # A setting, ours or the library's, asks for no caching.
    TURNED_OFF = "turned_off"
    # Other ranks join in the compile, and would wait for one that skipped it.
    COLLECTIVE = "collective"
    # The result cannot be saved, or would not work on another node.
    NOT_STORABLE = "not_storable"
    # The library had it already, from its own folder or from the job.
    LIBRARY_HAD_IT = "library_had_it"
    ADAPTER_FAILED = "adapter_failed"
    # It was compiled on the stand-in GPU, which may have shaped it.
    REHEARSED = "rehearsed"


class Uncacheable(KernelCacheError):
    """A compile cannot be cached, so it is left to its compiler. The message says why, and `cause` is its kind."""

    def __init__(self, reason: str, cause: Cause = Cause.UNKNOWN_INPUT) -> None:
        super().__init__(reason)
        self.cause = Cause(cause)


class NotRecognised(KernelCacheError):
    """A library is not as its adapter expects, so the adapter leaves it alone."""


class DeviceError(KernelCacheError):
    """CuPy or the GPU is missing, or a binary does not load."""


class LoadError(DeviceError):
    """The loader refused a binary, so another build of it may do."""


class CacheMissError(KernelCacheError):
    """A kernel is not cached, and strict mode forbids compiling it."""


class DamagedRecord(KernelCacheError):
    """Stored bytes are not what was written. The message says how."""


class RefusedRecord(DamagedRecord):
    """Signatures are checked, and no trusted key has signed a record from outside the machine."""


class RevokedRecord(DamagedRecord):
    """A record is sound, but its build has been revoked. The message says by whom, and why."""


class UnreadableRecord(DamagedRecord):
    """This process lacks the memory, room or descriptors to read a record. It may be sound, so it must stay."""


class BundleError(KernelCacheError):
    """A bundle cannot be read or written."""


class PrewarmError(KernelCacheError):
    """A prewarm did not build every kernel, or had none to build. `report` says what it did."""

    def __init__(self, message: str, report: object = None) -> None:
        super().__init__(message)
        self.report: Any = report


def describe(error: BaseException) -> str:
    """Says what went wrong in an adapter, for the middle of a sentence."""
    return (str(error) if isinstance(error, NotRecognised) else f"{type(error).__name__}: {error}").rstrip(".")
