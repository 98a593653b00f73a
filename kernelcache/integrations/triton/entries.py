"""How Triton's files become an entry, and come back. A kernel's group of files is one, and so is a lone file."""

import json
import os
from collections.abc import Mapping
from typing import Any

from kernelcache.compilers.triton_recipe import NO_RECIPE
from kernelcache.entries.entry import Entry
from kernelcache.entries.key import Key
from kernelcache.integrations.triton.calls import Compile
from kernelcache.integrations.triton.details import target_name
from kernelcache.integrations.triton.globals_read import Globals
from kernelcache.integrations.triton.origin import ORIGIN, TOOLCHAIN
from kernelcache.integrations.triton.recipes import NotRepeatable, recipe_of
from kernelcache.support.job_signals import passed_on

_BINARY_SUFFIXES = (".cubin", ".hsaco")
# The label under which an entry keeps the file name of its binary.
_BINARY_FILE = "binary file"


def key_of(triton_key: str, filename: str, left_out: Mapping[str, str] | None = None) -> Key:
    """Makes the key of a group or a lone file, from Triton's digest and the parts that it leaves out."""
    return Key({"triton key": triton_key, "file": filename, **(left_out or {})}, toolchain=TOOLCHAIN)


def name_of(filename: str) -> str:
    """Returns the name of the kernel or the library that a file belongs to."""
    return filename.partition(".")[0]


def metadata_in(files: Mapping[str, bytes], filename: str) -> dict[str, Any]:
    """Returns what Triton noted of a kernel, in the file that its group is named after."""
    try:
        return dict(json.loads(files[filename]))
    except (ValueError, LookupError, TypeError):
        return {}


@passed_on
def entry_with(key: Key, files: Mapping[str, bytes], call: Compile | None, read: Globals) -> Entry:
    """Makes the entry that holds these files, with the recipe of the compile that made them."""
    filename = key.parts["file"]
    binary = next((name for name in files if name.endswith(_BINARY_SUFFIXES)), next(iter(files)))
    recipe, labels = None, {_BINARY_FILE: binary}
    try:
        recipe = recipe_of(call, read) if call else None
    except NotRepeatable as reason:
        labels[NO_RECIPE] = str(reason)
    # The kernel is worth keeping without one.
    except Exception as error:
        labels[NO_RECIPE] = f"its arguments are not recognised ({error!r})"
    return Entry(
        key,
        files[binary],
        name=name_of(filename),
        built_for=_target(metadata_in(files, filename)),
        files={name: content for name, content in files.items() if name != binary},
        recipe=recipe,
        labels=labels,
        origin=ORIGIN,
    )


def files_in(entry: Entry) -> dict[str, bytes]:
    """Returns an entry's files under Triton's names."""
    return {**entry.files, os.path.basename(entry.labels[_BINARY_FILE]): entry.binary}


def _target(metadata: Mapping[str, Any]) -> str:
    try:
        target = metadata["target"]
        return target_name(target["backend"], target["arch"])
    except (LookupError, TypeError):
        return ""
