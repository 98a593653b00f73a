"""The C that every CPU kernel carries so that Python can call it as a built-in function, and its Python side.

A call through ctypes takes ten times as long. The C needs no header and links to nothing: it is handed the few
functions of Python's stable ABI that it calls, and reads tuples, arrays and scalars where `_interface` has found
their fields. It also has the hot call's comparison of arrays, so that this needs no compile or entry of its own.
"""

import _ctypes
import ctypes
import struct
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import numpy as np

from kernelcache.errors import DeviceError
from kernelcache.jitting.tracing.libraries import OWNS_DATA

# Appended to a kernel's symbol for the one function that its library exports.
EXPORTED = "_builtin"
# Where an array's address or a scalar's value lies in its object. Its type lies just before.
PAYLOAD = object.__basicsize__
_ITEMS, _BYTES = tuple.__basicsize__, bytes.__basicsize__ - 1
_FUNCTIONS = (
    "PyCFunction_NewEx",
    "PyBool_FromLong",
    "PyObject_RichCompareBool",
    "PyEval_SaveThread",
    "PyEval_RestoreThread",
)
# Positions in `kc_methods`.
_RUN, _MATCH = 0, 1
_Exported = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_char_p, ctypes.c_int, ctypes.py_object)

# `kc_match` reads what `Builtins.matcher` packs. The 2 in it is Py_EQ.
INTERFACE = """static struct kc_interface {
  long long payload, items, bytes;
  void* (*new_builtin)(const void*, void*, void*);
  void* (*new_bool)(long);
  int (*compare)(void*, void*, int);
  void* (*release_gil)(void);
  void (*take_gil)(void*);
} kc_python;
typedef struct {
  void* type; long long address; int rank; long long *shape, *strides; void *base, *dtype; int flags;
} kc_array;
#define KC_HEADER(object) ((const kc_array*)((object) + kc_python.payload - sizeof(void*)))
static void* kc_match(char* packed, char** objects, long long count) {
  const long long* word = (const long long*)(packed + kc_python.bytes);
  for (int at = 0; at < count; at++) {
    const kc_array* array = KC_HEADER(objects[at]);
    void *type = (void*)*word++, *dtype = (void*)*word++;
    if (array->type != type || (array->flags | OWNS_DATA) != *word++ || array->rank != *word++) goto differs;
    for (int axis = 0; axis < array->rank; axis++)
      if (array->shape[axis] != *word++ || array->strides[axis] != *word++) goto differs;
    if (array->dtype != dtype && kc_python.compare(array->dtype, dtype, 2) != 1) goto differs;
  }
  for (long long pairs = *word++; pairs; pairs--, word += 4) {
    const long long distance = KC_HEADER(objects[word[0]])->address - KC_HEADER(objects[word[1]])->address;
    if (word[2] < distance && distance < word[3]) goto differs;
  }
  return kc_python.new_bool(1);
differs:
  return kc_python.new_bool(0);
}""".replace("OWNS_DATA", str(OWNS_DATA))


def exported(symbol: str) -> str:
    """Returns the C of the function that makes built-in functions of `kc_run` and `kc_match`."""
    # These are PyMethodDefs. 8 is METH_O, and 128 is METH_FASTCALL.
    return f"""static struct {{ const char* name; void* function; int flags; const char* text; }} kc_methods[] = {{
  {{ "{symbol}", (void*)kc_run, 8, 0 }}, {{ "kc_match", (void*)kc_match, 128, 0 }} }};
void* {symbol}{EXPORTED}(const struct kc_interface* python, int method, void* packed) {{
  kc_python = *python;
  return kc_python.new_builtin(&kc_methods[method], packed, 0);
}}"""


class Builtins:
    """Makes the built-in functions of one loaded kernel."""

    def __init__(self, library: int, symbol: str) -> None:
        """Takes the loader's handle of a library. Raises OSError if it is not that kernel's."""
        self._make = _Exported(_ctypes.dlsym(library, symbol + EXPORTED))

    def launcher(self, launch: bytes) -> Callable[[tuple[Any, ...]], None]:
        """Returns a function that runs the kernel with a packed `kc_launch`, given a tuple of arrays and scalars."""
        made: Callable[[tuple[Any, ...]], None] = self._make(_interface(), _RUN, launch)
        return made

    def matcher(self, arrays: Sequence[Any], overlaps: Sequence[tuple[int, int, int, int]]) -> Callable[..., bool]:
        """Returns a function that says whether its arguments are like these NumPy arrays, and have no such overlap.

        Like means the same type, dtype, shape, strides and flags. Keep the types and dtypes alive while it is used.
        """
        words: list[int] = []
        for array in arrays:
            words += id(type(array)), id(array.dtype), array.flags.num | OWNS_DATA, array.ndim
            for pair in zip(array.shape, array.strides):
                words += pair
        words += len(overlaps), *[number for overlap in overlaps for number in overlap]
        made: Callable[..., bool] = self._make(_interface(), _MATCH, struct.pack(f"{len(words)}q", *words))
        return made


@cache
def _interface() -> bytes:
    """Packs a `kc_interface`. Raises DeviceError unless objects are laid out in memory as the C assumes."""

    def read(address: int, form: str) -> tuple[Any, ...]:
        return struct.unpack(form, ctypes.string_at(address, struct.calcsize(form)))

    array, scalar, text = np.empty(3), np.int16(12345), b"text"
    objects = (array, scalar)
    kind, data, rank, shape, strides, _, dtype, flags = read(id(array) + PAYLOAD - 8, "PPiPPPPi")
    found = kind, data, rank, dtype, flags, *read(id(objects) + _ITEMS, "P"), *read(id(scalar) + PAYLOAD, "h")
    wanted = id(np.ndarray), array.__array_interface__["data"][0], 1, id(array.dtype), array.flags.num, id(array), 12345
    if found != wanted or read(shape, "q") + read(strides, "q") + read(id(text) + _BYTES, "4s") != (3, 8, text):
        raise DeviceError(f"the CPU back end does not know the objects of this Python and NumPy {np.__version__}")
    addresses = [ctypes.addressof(ctypes.c_char.in_dll(ctypes.pythonapi, name)) for name in _FUNCTIONS]
    return struct.pack(f"3q{len(addresses)}P", PAYLOAD, _ITEMS, _BYTES, *addresses)
