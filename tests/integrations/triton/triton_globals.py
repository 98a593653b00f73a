"""Kernels that each store VALUE, which reaches them in a way that Triton's digest leaves out."""

import collections
import dataclasses
import enum
import os
import re
import types

import triton
import triton.language as tl

VALUE = int(os.environ["VALUE"])
X = triton.MockTensor(tl.int32)
# Triton 3.4 has no constexpr functions that it hashes.
constexpr_function = getattr(triton, "constexpr_function", None) or tl.constexpr_function

cfg = types.ModuleType("cfg")
cfg.PLAIN, cfg.WRAPPED = VALUE, tl.constexpr(VALUE)
cfg.inner = types.SimpleNamespace(sizes=(1, VALUE))
TABLE = {"a": [VALUE]}
KIND = tl.int8 if VALUE == 3 else tl.int16
cfg.SIZES = collections.namedtuple("Sizes", "block")(VALUE)
Mode = enum.Enum("Mode", {"FAST": VALUE})
choose = tl.minimum if VALUE == 3 else tl.maximum


@dataclasses.dataclass(frozen=True)
class Settings:
    width: int = 1
    HIDDEN = VALUE

    @property
    def size(self):
        return self.width * VALUE


SETTINGS = Settings()


@constexpr_function
def from_global():
    return VALUE


@constexpr_function
def from_table(name):
    return TABLE[name][0]


@constexpr_function
def from_environment():
    return int(os.environ["VALUE"])


@constexpr_function
def from_object():
    settings = SETTINGS
    return settings.size


@constexpr_function
def from_file():
    with open("value") as file:
        return int(file.read())


@constexpr_function
def from_whole_module():
    module = cfg
    return module.PLAIN


@constexpr_function
def from_import():
    import os

    return int(os.environ["VALUE"])


def enclosing(value):
    @constexpr_function
    def from_closure():
        return value

    return from_closure


from_closure = enclosing(VALUE)


@triton.jit
def with_default(value: tl.constexpr = VALUE):
    return value


if VALUE == 3:

    @triton.jit
    def either():
        return 3

else:

    @triton.jit
    def either():
        return 7


cfg.HELD = tl.constexpr(either)


@triton.jit
def module_int(x):
    tl.store(x, cfg.PLAIN)


@triton.jit
def module_constexpr(x):
    tl.store(x, cfg.WRAPPED)


@triton.jit
def nested(x):
    tl.store(x, cfg.inner.sizes[1])


@triton.jit
def named_tuple(x):
    tl.store(x, cfg.SIZES.block)


@triton.jit
def dtype_alias(x):
    tl.store(x, KIND.primitive_bitwidth // 2 - 1)


@triton.jit
def builtin_alias(x):
    tl.store(x, choose(3, 7))


@triton.jit
def default(x):
    tl.store(x, with_default())


@triton.jit
def held_function(x):
    tl.store(x, cfg.HELD())


@triton.jit
def called(x, F: tl.constexpr):
    tl.store(x, F())


@triton.jit
def table(x):
    tl.store(x, from_table("a"))


@triton.jit
def enum_argument(x, MODE: tl.constexpr):
    tl.store(x, value_of(MODE))


@constexpr_function
def value_of(mode):
    return mode.value


@triton.jit
def object_argument(x, GIVEN: tl.constexpr):
    tl.store(x, GIVEN.HIDDEN)


KNOWABLE = [
    *[(each,) for each in (module_int, module_constexpr, nested, named_tuple, dtype_alias, builtin_alias)],
    *[(each,) for each in (default, held_function, table)],
    *[(called, each) for each in (from_global, from_environment, from_object, from_closure)],
    (enum_argument, Mode.FAST),
    (object_argument, SETTINGS),
]
UNKNOWABLE = [(called, each) for each in (from_file, from_whole_module, from_import)]


def stored(kernel, *arguments):
    """Launches a kernel, and returns the number that its code stores."""
    (number,) = re.findall(r"arith.constant (\d+)", kernel[(1,)](X, *arguments).asm["ttir"])
    return int(number)
