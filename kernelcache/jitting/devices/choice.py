"""Parses device names, and finds the devices that they mean."""

import os
import re

from kernelcache.compilers.targets import PREWARM_VARIABLE
from kernelcache.errors import ArgumentError, DeviceError
from kernelcache.jitting.devices.cpu import CPU
from kernelcache.jitting.devices.cuda import current_device, numbered_device
from kernelcache.jitting.devices.device import Device
from kernelcache.support.units import tidy


def resolve_device(name: str) -> Device:
    """Returns the device for a name from `check_device`. Under a prewarm, the CPU stands in for a missing GPU."""
    if name == "cpu":
        return CPU
    try:
        return current_device() if name == "cuda" else numbered_device(int(name.removeprefix("cuda:")))
    except DeviceError:
        if PREWARM_VARIABLE not in os.environ:
            raise
        return CPU


def check_device(value: object) -> str:
    """Normalizes a device name to cpu, cuda or cuda:N, or raises ArgumentError."""
    text = tidy(value).lower().replace(" ", "")
    if not re.fullmatch(r"cpu|cuda(:[0-9]{1,4})?", text):
        raise ArgumentError(f"{value!r} is not a device; write cpu, cuda or cuda:1")
    return text
