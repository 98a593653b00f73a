"""Names the model of the active GPU. Triton's key for tuning results has only its architecture."""

import sys
from contextlib import suppress
from typing import Any

import triton

from kernelcache.errors import DeviceError
from kernelcache.support.gpu_profile import read_profile

# These tell apart the slices of one card, and the cards that share a name.
_PROPERTIES = {"multiprocessor_count": "multiprocessors", "mem_bus_width": "bits of memory bus"}


def gpu_model() -> str:
    """Describes the GPU on which Triton launches, as far as its driver tells. It is "" if there is no driver."""
    try:
        driver = triton.runtime.driver.active
        device = driver.get_current_device()
    except RuntimeError:
        return ""
    properties = driver.utils.get_device_properties(device)
    sizes = [f"{properties[name]} {unit}" for name, unit in _PROPERTIES.items() if name in properties]
    return ", ".join(filter(None, [properties.get("name") or _name(driver, device), *sizes]))


def _name(driver: Any, device: int) -> str:
    # Asking for the interface imports torch, which a job without it must not pay for.
    if torch := sys.modules.get("torch"):
        # A build of torch without CUDA raises AssertionError.
        with suppress(AttributeError, AssertionError, RuntimeError):
            interface = driver.get_device_interface() if hasattr(driver, "get_device_interface") else torch.cuda
            return str(interface.get_device_name(device))
    with suppress(DeviceError):
        return read_profile(device).name
    return ""
