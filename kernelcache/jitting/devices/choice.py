"""Parses device names, and finds the devices that they mean."""

import os
import re
from contextlib import suppress
from typing import TYPE_CHECKING

from kernelcache.compilers.targets import PREWARM_VARIABLE, resolve_target
from kernelcache.errors import ArgumentError, DeviceError
from kernelcache.jitting.devices.cpu import CPU
from kernelcache.jitting.devices.cuda import cuda_device, current_device, numbered_device
from kernelcache.jitting.devices.device import Device
from kernelcache.jitting.tracing.libraries import TORCH, Library
from kernelcache.support.imports import late
from kernelcache.support.units import tidy

if TYPE_CHECKING:
    from kernelcache.jitting.devices import torch_devices
else:
    torch_devices = late("kernelcache.jitting.devices.torch_devices")


def device_at(index: int | None, library: Library) -> Device:
    """Returns the device that runs on a library's arrays on the GPU with this index, or for None on the host."""
    if library is TORCH:
        return torch_devices.torch_device(index)
    return CPU if index is None else cuda_device(index)


def resolve_device(name: str, library: Library) -> Device:
    """Returns the device for a name from `check_device`. Under a prewarm, the CPU stands in for a missing GPU."""
    if name == "cpu":
        return device_at(None, library)
    index = None if name == "cuda" else int(name.removeprefix("cuda:"))
    try:
        if library is TORCH:
            return torch_devices.chosen_gpu(index)
        return current_device() if index is None else numbered_device(index)
    except DeviceError:
        if PREWARM_VARIABLE not in os.environ:
            raise
        return device_at(None, library)


def target_named(name: str, library: Library) -> str:
    """Returns a target's canonical name. For tensors, `cuda` is torch's current GPU, which takes no CuPy to find."""
    if library is TORCH and tidy(name).lower() in ("cuda", "gpu"):
        with suppress(DeviceError):
            return torch_devices.chosen_gpu(None).target
    return resolve_target(name)


def check_device(value: object) -> str:
    """Normalizes a device name to cpu, cuda or cuda:N, or raises ArgumentError."""
    text = tidy(value).lower().replace(" ", "")
    if not re.fullmatch(r"cpu|cuda(:[0-9]{1,4})?", text):
        raise ArgumentError(f"{value!r} is not a device; write cpu, cuda or cuda:1")
    return text
