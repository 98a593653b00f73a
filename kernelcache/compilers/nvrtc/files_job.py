"""The job that builds a `cuda files` recipe, in a temporary copy of its files."""

import os
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import NamedTuple

from kernelcache.compilers.nvrtc import layout
from kernelcache.entries.entry import Recipe
from kernelcache.entries.key import Key
from kernelcache.errors import CompileError
from kernelcache.headers.source import Source
from kernelcache.support.limits import cause_of

# A cubin that has this in it has the path of a header.
SCRATCH_PREFIX = ".kernelcache-rebuild-"


class FilesJob(NamedTuple):
    """A recipe with its headers at hand."""

    # Its sibling stands for the recipe. That of the build is known only once its lookups have been made.
    key: Key
    recipe: Recipe
    headers: Mapping[str, bytes]
    # Where each kind of installed tree is.
    trees: Mapping[str, str]

    @contextmanager
    def laid_out(self) -> Iterator[Source]:
        """Writes the files out for the length of a block. Raises CompileError if it cannot."""
        try:
            with tempfile.TemporaryDirectory(prefix=SCRATCH_PREFIX, ignore_cleanup_errors=True) as root:
                try:
                    source = layout.lay_out(self.recipe.data, self.headers, os.path.realpath(root), self.trees)
                except (LookupError, TypeError, ValueError, AttributeError) as error:
                    raise CompileError(f"its recipe cannot be read ({error!r})") from None
                yield source
        except OSError as error:
            raise CompileError(f"its headers cannot be written out: {cause_of(error)}") from None
