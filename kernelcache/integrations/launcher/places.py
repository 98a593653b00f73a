"""Places: names for files that are the same on every node, since a folder is named by its part in the command."""

import os
from typing import TYPE_CHECKING

from kernelcache.integrations.launcher.command import Command
from kernelcache.integrations.launcher.toolchain import Toolchain
from kernelcache.support.imports import late

if TYPE_CHECKING:
    from kernelcache.headers import file_macros
else:
    file_macros = late("kernelcache.headers.file_macros")

SOURCE = "[source]"


class Places:
    """Turns names such as "[source]/util.h" and "[2]/vector" into this node's paths. Any other name is absolute."""

    def __init__(self, command: Command, toolchain: Toolchain) -> None:
        # The folders that are searched, in order.
        self.search = [f"[{at + 1}]" for at in range(len(toolchain.search))]
        self.quoted_only = toolchain.quoted_only
        self.source = f"{SOURCE}/{os.path.basename(command.source)}"
        # The forced includes that lie at their own paths, and the names of those that are searched for.
        direct = [path for path in toolchain.forced if os.path.isfile(path)]
        self.forced = [f"[forced {at + 1}]/{os.path.basename(path)}" for at, path in enumerate(direct)]
        self.forced_names = [path for path in toolchain.forced if path not in direct]
        # Each as the compiler spells it.
        self.folders = {SOURCE: os.path.dirname(command.source), **dict(zip(self.search, toolchain.search))}
        self.folders |= {name.partition("/")[0]: os.path.dirname(path) for name, path in zip(self.forced, direct)}
        if self.forced_names:
            self.folders["[.]"] = ""
        self._prefixes = {name: os.path.join(path, "") for name, path in self.folders.items()} | {"": "/"}
        self._resolved: dict[str, str] = {}
        self._system = {name for name, path in zip(self.search, toolchain.search) if path not in toolchain.user_folders}
        self._built_in = {name for name in self.search if self.folders[name] not in toolchain.given_folders}
        self.missing_folders = toolchain.missing_folders
        self._command = command

    def path(self, name: str) -> str:
        """Returns where a named file would be."""
        folder, _, rest = name.partition("/")
        return self._prefixes[folder] + rest

    def spelled(self, name: str) -> str:
        """Returns a named file's path as a depfile has it."""
        return self.path(name).removeprefix("./")

    def names_of(self, path: str) -> list[str]:
        """Lists the names of a path that the compiler gave, by the folders that it may be from, the nearest first."""
        names = []
        for folder, prefix in self._prefixes.items():
            # gcc resolves the links in a system header's path, if that makes it shorter.
            for start in {prefix.removeprefix("./"), self._real(folder)} if folder else ():
                if path.startswith(start) and os.path.isabs(path) == os.path.isabs(start):
                    names.append(f"{folder}/{path[len(start) :]}")
        return sorted(dict.fromkeys(names), key=lambda name: (len(name.partition("/")[2]), name))

    def changed_folder(self) -> str | None:
        """Returns a folder that has come or gone since the compiler said which it searches."""
        gone = (path for path in self.folders.values() if not os.path.exists(path or "."))
        return next(gone, None) or next(filter(os.path.isdir, self.missing_folders), None)

    def is_system_header(self, name: str) -> bool:
        """Whether a name is in a folder of system headers."""
        return name.partition("/")[0] in self._system

    def is_given(self, name: str) -> bool:
        """Whether a name is in a folder that the command brings, and not in one of the compiler's own."""
        return name.partition("/")[0] not in self._built_in

    def owner_of(self, folder: str) -> "file_macros.Owner":
        """Tells whose headers a named folder holds."""
        owner = file_macros.owner_of(self.path(folder) or ".")
        return file_macros.Owner.SYSTEM if owner == file_macros.Owner.USER and not self.is_given(folder) else owner

    def is_installed(self, folder: str) -> bool:
        """Whether a named folder is the system's or a package's."""
        return self.owner_of(folder) != file_macros.Owner.USER

    def in_output(self, name: str, *, is_mapped: bool) -> str:
        """Returns all that decides what __FILE__ is in a named file. With `is_mapped`, prefix maps count."""
        paths = [self._command.source if name == self.source else self.path(name)]
        # gcc resolves the links in a system header's path, if that makes it shorter.
        if self.is_system_header(name) and len(real := os.path.realpath(paths[0])) < len(paths[0]):
            paths.append(real)
        # Compilers differ in which of several maps they take.
        maps = list(enumerate(self._command.mapped_in_macros if is_mapped else (), 1))
        mapped = ([f"[map {at}]{path.removeprefix(old)}" for at, old in maps if path.startswith(old)] for path in paths)
        return " ".join(" ".join(each) or path for each, path in zip(mapped, paths))

    def _real(self, folder: str) -> str:
        if folder not in self._resolved:
            self._resolved[folder] = os.path.join(os.path.realpath(self._prefixes[folder]), "")
        return self._resolved[folder]
