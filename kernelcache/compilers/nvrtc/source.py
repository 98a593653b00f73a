"""Source: one compile's inputs, before any header has been looked for."""

import os
from typing import NamedTuple

from kernelcache.compilers.nvrtc.options import Options


class Source(NamedTuple):
    """CUDA source as its caller gave it."""

    text: bytes
    # Quoted includes are looked for beside it. With None there is nothing beside the source.
    path: str | None
    options: Options
    name_expressions: tuple[str, ...]

    @property
    def folder(self) -> str | None:
        """The folder of `path`."""
        return None if self.path is None else os.path.dirname(self.path) or "."
