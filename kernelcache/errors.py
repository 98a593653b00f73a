"""The exceptions that kernelcache raises on purpose."""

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


class Unknowable(KernelCacheError):
    """Raised when a key cannot cover all that can change the binary. The message says why."""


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


class UnreadableRecord(DamagedRecord):
    """This process lacks the memory, room or descriptors to read a record. It may be sound, so it must stay."""


class BundleError(KernelCacheError):
    """A bundle cannot be read or written."""


class PrewarmError(KernelCacheError):
    """A prewarm did not build every kernel, or had none to build. `report` says what it did."""

    def __init__(self, message: str, report: object = None) -> None:
        super().__init__(message)
        self.report: Any = report
