"""What there is to show of an entry, for `show` and for the service's page. Nothing in it is run."""

import time
from contextlib import suppress

from kernelcache.compilers.nvrtc import program
from kernelcache.entries.entry import Entry
from kernelcache.support.units import format_age, format_seconds, format_size


def facts_of(entry: Entry) -> dict[str, str]:
    recipe = entry.recipe
    return {
        "id": entry.id,
        "name": entry.name,
        "target": entry.target,
        "toolchain": entry.toolchain,
        "binary": format_size(len(entry.binary)),
        "compiled": f"{format_age(time.time() - entry.created)}, in {format_seconds(entry.compile_seconds)}",
        "recipe": f"{recipe.kind}, version {recipe.version}" if recipe else "no recipe, so it cannot be rebuilt",
    } | ({"files": ", ".join(entry.files)} if entry.files else {})


def labelled_parts(entry: Entry) -> list[tuple[str, str]]:
    labels = entry.labels
    return [(f"{part} ({labels[part]})" if part in labels else part, text) for part, text in entry.key.parts.items()]


def sources_of(entry: Entry) -> dict[str, str]:
    found = {name: data for name, data in entry.files.items() if name.endswith((".c", ".cu"))}
    if entry.recipe and entry.recipe[:2] == (program.RECIPE_KIND, program.RECIPE_VERSION):
        with suppress(LookupError, TypeError, ValueError):
            found |= program.from_recipe(entry.recipe.data).sources()
    return {name: data.decode(errors="replace") for name, data in found.items()}
