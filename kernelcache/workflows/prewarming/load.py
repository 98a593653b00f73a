"""load: puts a cached cubin on the current GPU."""

from contextlib import suppress
from typing import Any

from kernelcache.cache.cache import Cache
from kernelcache.cache.default import or_default
from kernelcache.compilers.gpu import Gpu, current_gpu
from kernelcache.entries.entry import Entry
from kernelcache.errors import ArgumentError, DeviceError, LoadError
from kernelcache.support.job_signals import passed_on
from kernelcache.workflows.prewarming.rebuild import CannotRebuild, finder_in, job_for, obtain_again


class Module:
    """A cubin loaded on one device."""

    def __init__(self, entry: Entry, gpu: Gpu, module: Any) -> None:
        self._entry = entry
        self._gpu = gpu
        self._module = module

    def get_function(self, name: str) -> Any:
        """Takes a name expression or a symbol, and returns a CuPy function: call it with (grid, block, args)."""
        try:
            return self._gpu.function(self._module, self._entry.lowered_names.get(name, name))
        except LoadError:
            known = ", ".join(self._entry.lowered_names) or "none"
            raise ArgumentError(
                f'{self._entry.name} has no kernel {name!r}; declare it extern "C", or list it in name_expressions '
                f"(which are: {known})"
            ) from None


@passed_on
def load(entry: Entry, *, cache: Cache | None = None) -> Module:
    """Loads an entry on the current device, once. If the driver refuses it, it is rebuilt in `cache`."""
    if not isinstance(entry, Entry):
        raise ArgumentError(f"load takes the Entry that compile_cuda returns, not {type(entry).__name__}")
    gpu = current_gpu()
    if not gpu.runs(entry.target):
        raise ArgumentError(f"{entry.name} was compiled for {entry.target}, and {gpu} is {gpu.target}")
    cache = or_default(cache)
    with suppress(LoadError):
        return Module(entry, gpu, gpu.load(entry))
    try:
        # The lookup finds that the stored one is refused too, and so replaces it.
        job = job_for(entry, entry.target, cache.folder, finder_in(cache))
        other = obtain_again(cache, job, entry, gpu.load).entry
        return Module(other, gpu, gpu.load(other))
    except CannotRebuild as reason:
        raise DeviceError(f"{entry.name} does not load on {gpu}, and cannot be built again: {reason}") from reason
    except LoadError as error:
        raise DeviceError(f"{entry.name} does not load on {gpu}, even when it is built again: {error}") from error
