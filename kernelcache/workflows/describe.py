"""What there is to show of an entry, for `show` and for the service's page. Nothing in it is run."""

import time
from contextlib import suppress

from kernelcache.compilers.nvrtc import cubin, program
from kernelcache.entries.entry import BINARY, KERNEL, Entry, contents_of
from kernelcache.support.units import format_age, format_seconds, format_size

# A larger file is not read to be described.
_MAX_READ_BYTES = 32 << 20


def sizes_of(entry: Entry) -> dict[str, int]:
    """Returns the unpacked size of each of an entry's files, the binary first."""
    return {name: len(content) for name, content in contents_of(entry).items()}


def facts_of(entry: Entry) -> dict[str, str]:
    """Returns the one-line facts of an entry, by their headings."""
    recipe = entry.recipe
    facts = {
        "id": entry.id,
        "name": entry.name,
        "target": entry.target,
        "toolchain": entry.toolchain,
        "binary": format_size(sizes_of(entry)[BINARY]),
        "compiled": f"{format_age(time.time() - entry.created)}, in {format_seconds(entry.compile_seconds)}",
        "recipe": f"{recipe.kind}, version {recipe.version}" if recipe else "no recipe, so it cannot be rebuilt",
    }
    others = {
        "origin": entry.origin,
        "role": "" if entry.role == KERNEL else entry.role,
        "files": ", ".join(entry.files),
    }
    return facts | {heading: text for heading, text in others.items() if text}


def labelled_parts(entry: Entry) -> list[tuple[str, str]]:
    """Lists the key parts and then the details, each under its name and what the user called it."""
    labels, parts = entry.labels, [*entry.key.parts.items(), *entry.details.items()]
    return [(f"{part} ({labels[part]})" if part in labels else part, text) for part, text in parts]


def resources_of(entry: Entry) -> list[cubin.Resources]:
    """Lists what each function of a cubin uses. It is empty for any other binary."""
    return cubin.resources(entry.binary) if sizes_of(entry)[BINARY] <= _MAX_READ_BYTES else []


def sources_of(entry: Entry) -> dict[str, str]:
    """Returns the C and CUDA sources among an entry's files and in its recipe."""
    sizes = sizes_of(entry)
    found = {
        name: entry.files[name]
        for name in entry.files
        if name.endswith((".c", ".cu")) and sizes[name] <= _MAX_READ_BYTES
    }
    if entry.recipe and entry.recipe[:2] == (program.RECIPE_KIND, program.RECIPE_VERSION):
        with suppress(LookupError, TypeError, ValueError):
            found |= program.from_recipe(entry.recipe.data).sources()
    return {name: data.decode(errors="replace") for name, data in found.items()}
