"""Snapshot: a source that has been frozen into a Program, with every header that it can reach."""

import os
from collections.abc import Mapping
from typing import TYPE_CHECKING, NamedTuple

from kernelcache.compilers.job import Built
from kernelcache.compilers.nvrtc.program import Program
from kernelcache.compilers.nvrtc.toolchain import Nvrtc
from kernelcache.errors import ArgumentError, Cause, Uncacheable
from kernelcache.headers import installed
from kernelcache.headers.freezing import Freezer
from kernelcache.headers.lexer import names_in_line_directives, scan
from kernelcache.headers.source import Options
from kernelcache.settings.folder import Folder
from kernelcache.support.imports import late

if TYPE_CHECKING:
    from kernelcache.compilers.nvrtc import time_trace
else:
    time_trace = late("kernelcache.compilers.nvrtc.time_trace")

# The file of an entry that lists the installed headers that its compile read.
INSTALLED_READ = "installed headers read"


class NeedsTheCompiler(Uncacheable):
    """Raised when a source cannot be frozen, though NVRTC may be able to tell which headers it reads."""


class Snapshot(NamedTuple):
    """A Program, and where its files are on this machine."""

    program: Program
    # Where each of the program's trees is.
    roots: dict[str, str]
    # Where each of the user's headers was read from, by its name in the program.
    paths: Mapping[str, str] = {}
    # Whether any include folder is not in an installed tree.
    has_user_folders: bool = False

    def compile(self, nvrtc: Nvrtc, target: str) -> Built:
        """Compiles the program. Raises Uncacheable if installed headers have changed since they were hashed."""
        if not self.roots:
            return self.program.compile(nvrtc, target, self.roots)
        built, read = time_trace.compile_and_list(
            nvrtc, target, lambda chosen, more: self.program.compile(chosen, target, self.roots, more)
        )
        for name, root in self.roots.items():
            if not installed.still_has(root, self.program.trees[name]):
                raise Uncacheable(f"the headers in {root} changed while this process was running", Cause.CHANGED_INPUT)
        if read is None:
            return built
        # Every file is opened by an absolute path. Any other name is that of a header in memory, or is from #line.
        made_up = names_in_line_directives((self.program.source, *self.program.headers.values()))
        names = sorted({self._in_tree(path) for path in read if os.path.isabs(path) and path not in made_up})
        return built._replace(files={INSTALLED_READ: os.fsencode("\n".join(names))})

    def _in_tree(self, path: str) -> str:
        """Returns the name of a header's tree, a slash, and its path in that."""
        folder, file = os.path.split(path)
        # After a link, ".." leads elsewhere than the path's text says.
        normal = os.path.join(os.path.realpath(folder), file) if "/../" in path else os.path.normpath(path)
        for name, root in self.roots.items():
            if normal.startswith(f"{root}/"):
                return name + normal.removeprefix(root)
        raise NeedsTheCompiler(f"an installed header includes {path} by way of a macro")


def snapshot(
    source: bytes, beside: str | None, options: Options, name_expressions: tuple[str, ...], folder: Folder | None
) -> Snapshot:
    """Freezes a source and the headers that it can reach. Raises NeedsTheCompiler or Uncacheable.

    `beside` is where the source's own quoted includes are looked for first.
    """
    if reason := options.unknowable or _why_options_are_unknowable(options):
        raise Uncacheable(reason)
    try:
        found = Freezer(options, folder)
        source = found.run(source, beside)
        trees = {name: installed.presumed_identity(tree, folder) for tree, name in found.tree_names.items()}
    except (Uncacheable, OSError, ArgumentError) as error:
        # The compiler may never reach the file that is in the way.
        raise NeedsTheCompiler(str(error)) from None
    others = tuple(options.others)
    program = Program(source, found.headers, found.links, found.include_path, trees, others, name_expressions)
    roots = {name: tree.root for tree, name in found.tree_names.items()}
    paths = {name: real for real, (name, _) in found.seen.items()}
    return Snapshot(program, roots, paths, has_user_folders=not all(found.search.values()))


def _why_options_are_unknowable(options: Options) -> str:
    found = scan(os.fsencode("\n".join(options.others)))
    return "an option has an include in it" if found.references else found.unknowable.replace("it ", "an option ", 1)
