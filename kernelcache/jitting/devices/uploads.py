"""Keeps one copy of each constant on each device, for as long as a compiled function uses it."""

from collections.abc import Hashable
from typing import Any
from weakref import WeakValueDictionary

from kernelcache.jitting.devices.device import Device
from kernelcache.jitting.tracing.constants import content_key
from kernelcache.jitting.tracing.dtypes import HostArray

_uploaded: WeakValueDictionary[tuple[Device, Hashable], Any] = WeakValueDictionary()


def uploaded(values: HostArray, device: Device) -> Any:
    """Returns a constant's array on a device, which must be the current one."""
    key = device, content_key(values)
    array = _uploaded.get(key)
    return _uploaded.setdefault(key, device.upload(values)) if array is None else array
