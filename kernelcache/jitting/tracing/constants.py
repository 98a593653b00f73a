"""Frozen arrays, which all traces share by their content, so that a new batch size makes no new copy."""

from collections.abc import Hashable
from weakref import WeakValueDictionary

import numpy as np
import xxhash

from kernelcache.jitting.tracing.dtypes import HostArray, supported
from kernelcache.jitting.tracing.nodes import Graph, Node

_frozen: WeakValueDictionary[Hashable, HostArray] = WeakValueDictionary()


def add_constant(graph: Graph, values: HostArray) -> Node:
    """Adds a node that has the values which this array has now."""
    node = graph.add("constant", (), values.shape, supported(values.dtype), len(graph.constants))
    graph.constants.append(_frozen_copy(values))
    return node


def _frozen_copy(values: HostArray) -> HostArray:
    """Returns a private C-contiguous copy of an array: the same one for equal arrays, while a trace holds it."""
    copy = np.array(values, order="C")
    return _frozen.setdefault(content_key(copy), copy)


def content_key(values: HostArray) -> tuple[Hashable, ...]:
    """Returns a key that is equal for arrays of the same shape, dtype and bits."""
    return values.shape, values.dtype, xxhash.xxh3_128_digest(values.ravel().view(np.uint8).data)
