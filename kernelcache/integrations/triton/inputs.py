"""What decides a kernel's files and is not in Triton's digest of it."""

import hashlib
import os
import sys
from functools import cache, lru_cache
from pathlib import Path
from typing import Any, NamedTuple

import triton

from kernelcache.entries.entry import Entry
from kernelcache.entries.key import digest
from kernelcache.errors import Cause, Uncacheable
from kernelcache.integrations.triton.calls import Compile
from kernelcache.integrations.triton.details import constexprs_of, listed
from kernelcache.integrations.triton.globals_read import Globals, globals_of_source
from kernelcache.integrations.triton.recipes import is_inductors
from kernelcache.integrations.triton.switches import PACKAGE, checked_options, conditions_beyond, content_of

# The back ends whose variables and tools are known.
BACKENDS = ("cuda", "hip")


class Inputs(NamedTuple):
    """The globals that a kernel reads, and the state of the compiler as lines of `name: value`."""

    read: Globals = Globals()
    compiler: str = ""

    def parts(self) -> dict[str, str]:
        """Returns the parts of the key beside Triton's digest. Most kernels have none."""
        return self.read.parts() | ({"compiler": self.compiler} if self.compiler else {})


def inputs_of(call: Compile) -> Inputs:
    """Finds a compile's other inputs. Raises Uncacheable if one cannot be known."""
    if _has_torch_disabled_caches(call.src):
        raise Uncacheable("TORCHINDUCTOR_FORCE_DISABLE_CACHES is set", Cause.TURNED_OFF)
    compiler = conditions_beyond(call.env_vars, call.target) | _libraries(call.options)
    if getattr(call.options, "ir_override", None):
        raise Uncacheable("its ir_override file is not in Triton's key")
    checked_options(getattr(call.options, "ptx_options", None) or "")
    if getattr(getattr(call.src, "language", None), "name", "") == "GLUON":
        compiler["gluon"] = _gluon_files()
    return Inputs(globals_of_source(call.src), listed(compiler.items()))


def is_proven(entry: Entry, call: Compile, inputs: Inputs) -> bool:
    """Whether an entry is right for a compile, though an earlier kernelcache may have stored it.

    Those gave a key with no other parts to some kernels that now have one. On Python 3.13 they read no globals at all,
    and then stored no details.
    """
    if inputs.parts() or not hasattr(call.src, "fn"):
        return True
    # TRITON_STORE_BINARY_ONLY leaves the stages out.
    if not any(name.endswith(".llir") for name in entry.files):
        return False
    if "constexprs" in entry.details:
        return entry.details["constexprs"] == constexprs_of(call.src)
    return not inputs.read.relies_on_names


def _has_torch_disabled_caches(source: Any) -> bool:
    """Whether Inductor generated a kernel with its caches off. A compile worker learns that only from the kernel."""
    if not is_inductors(source):
        return False
    # In the generated module, the function's name stands for the autotuner that decorates it.
    autotuner = source.fn.fn.__globals__.get(source.fn.fn.__name__)
    return bool(getattr(autotuner, "inductor_meta", {}).get("force_disable_caches"))


def _libraries(options: Any) -> dict[str, str]:
    """Identifies each linked library whose present content Triton has not hashed.

    The NVIDIA back end reads a file only once. The AMD one hashes only paths, even of the bitcode that it ships.
    """
    hash_of = getattr(sys.modules[type(options).__module__], "file_hash", None)
    found, paths = {}, dict(options.extern_libs or ())
    if "ocml" in paths and getattr(triton.knobs.compilation, "enable_asan", False):
        paths["asanrtl"] = os.path.join(os.path.dirname(paths["ocml"]), "asanrtl.bc")
    for name, path in paths.items():
        content = content_of(path)
        if not hash_of or hash_of(path) != _sha256(path, content):
            found[f"library {name}"] = content
    return found


@lru_cache(maxsize=64)
def _sha256(path: str, content: str) -> str:
    return hashlib.sha256(Path(path).read_bytes()).hexdigest()


@cache
def _gluon_files() -> str:
    """Hashes Gluon's front end, which Triton's digest of itself leaves out."""
    return digest(b"".join(path.read_bytes() for path in sorted(Path(PACKAGE, "experimental/gluon").rglob("*.py"))))
