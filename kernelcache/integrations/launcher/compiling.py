"""Compile: one command, served from the cache or run and stored.

The files that a compile reads are known only after it. So a lookup takes two steps: the command finds the manifests
of its earlier compiles, and the present state of a manifest's files finds the output.
"""

import os
import re
import signal
import subprocess
import sys
from collections.abc import Sequence
from typing import TYPE_CHECKING

from kernelcache.cache.adapter import Adapter
from kernelcache.cache.claim import Claim
from kernelcache.cache.query import Query
from kernelcache.entries.entry import BINARY, MEMO, SOURCE_ENDINGS, Entry, entry_of
from kernelcache.entries.key import Key, as_lines, digest
from kernelcache.errors import Cause, Uncacheable
from kernelcache.integrations.launcher import depfile, toolchain
from kernelcache.integrations.launcher.command import ORIGIN, Command
from kernelcache.integrations.launcher.manifest import Manifest, States, content_at, unpacked
from kernelcache.integrations.launcher.places import Places
from kernelcache.integrations.launcher.turns import turn_at
from kernelcache.support.blob import MAX_IN_MEMORY, NamedFile
from kernelcache.support.imports import late
from kernelcache.support.units import encodable

if TYPE_CHECKING:
    import json
    import tempfile

    from kernelcache.headers import disk, watch
    from kernelcache.integrations.launcher import assembler, comparing, held_paths, survey
else:
    json = late("json")
    tempfile = late("tempfile")
    assembler = late("kernelcache.integrations.launcher.assembler")
    comparing = late("kernelcache.integrations.launcher.comparing")
    held_paths = late("kernelcache.integrations.launcher.held_paths")
    survey = late("kernelcache.integrations.launcher.survey")
    disk = late("kernelcache.headers.disk")
    watch = late("kernelcache.headers.watch")

ADAPTER = Adapter(ORIGIN)
_MANIFEST_PARTS = {"manifest": "2"}
# The entry's file that says how the compiler's messages spelled each path.
_SPELLINGS = "paths.json"
# A source up to this size is stored with its object, so that a later miss can show the lines that have changed.
_KEPT_SOURCE, _MAX_KEPT_SOURCE = "source", 256_000
_QUOTING = "\\\"'"
# Not within a longer path. The escape that sets a colour may come before it.
_START_OF_A_PATH = rb"(?:(?<![\w./-])|(?<=\x1b\[K)|(?<=\x1b\[\dm))"


class Compile:
    """One command's lookup and compile. Making one raises Uncacheable if no key can cover the command."""

    # The exit status, from the moment when the command's work has been done.
    status: int | None = None

    def __init__(self, command: Command, compiler: toolchain.Toolchain) -> None:
        self._command = command
        self._name = os.path.basename(command.source)
        if (source := content_at(command.source)) is None:
            raise Uncacheable(f"{command.source} cannot be read")
        self._source = source
        self._toolchain = compiler
        defined = (f"#define {each.replace('=', ' ', 1)}\n" for each in self._toolchain.macros)
        self._macros = os.fsencode("".join([*defined, *(f"#undef {name}\n" for name in self._toolchain.undefined)]))
        if b"__DATE__" in source + self._macros or b"__TIME" in source + self._macros:
            survey.read_repeatable(source + b"\n" + self._macros, self._name)
        self._places = Places(command, self._toolchain)
        self._states = States(self._places)
        self._parts = self._parts_of(source)
        is_kept = len(source) <= _MAX_KEPT_SOURCE and self._name.endswith(SOURCE_ENDINGS)
        self._kept_source = {_KEPT_SOURCE + os.path.splitext(self._name)[1]: source} if is_kept else {}
        self._details = {"implied options": _implied_options(self._toolchain.commands, command.options)}
        self._manifest: Manifest | None = None
        # The lookup of the output that a manifest has led to.
        self._output: Claim | None = None

    def run(self) -> None:
        """Gives the command's result, and sets `status`. Raises CacheMissError in strict mode."""
        query = Query(self._key(_MANIFEST_PARTS), self._name, role=MEMO, accept=self._leads_to_output)
        # The output's key is not known yet, so it is the manifests that others wait for.
        with turn_at(self._command.output), ADAPTER.find(query).acquire() as manifests:
            if self._output and self._output.entry:
                self._replay(self._output.entry)
                return
            output = self._output if self._output and self._output.is_cached else self._find_output(self._key({}))
            output.reason = manifests.reason or (self._output.reason if self._output else "")
            with output.acquire(lock=False):
                self._compile(manifests, output)

    def _parts_of(self, source: bytes) -> dict[str, str]:
        command, places = self._command, self._places
        variables = {
            name: os.environ[name].split(os.pathsep) for name in toolchain.PATH_VARIABLES if name in os.environ
        }
        parts = {
            "file": self._name,
            "source": digest(source),
            "options": "\n".join(command.options),
            "environment": as_lines(
                {name: " ".join(map(os.path.basename, paths)) for name, paths in variables.items()}
            ),
            "folders": " ".join(f"{name}{'s' if places.is_system_header(name) else ''}" for name in places.folders),
            "programs": as_lines(self._toolchain.programs),
            "commands key": digest(os.fsencode("\n".join(self._toolchain.commands))),
        }
        if command.mapped:
            folders = {name: os.path.abspath(path) for name, path in (places.folders | {"[.]": ""}).items()}
            matched = ([name for name, path in folders.items() if f"{path}/".startswith(old)] for old in command.mapped)
            parts["mapped folders"] = "\n".join(map(" ".join, matched))
        if command.is_relocatable:
            # nvcc makes a module's name from its path. Two copies of one source must not share it in one link.
            parts["output"] = os.path.relpath(command.output)
        if ADAPTER.cache.settings.cc_keep_paths:
            parts["paths"] = as_lines({"[.]": os.getcwd(), "arguments": " ".join(command.arguments)} | places.folders)
        return {name: encodable(text) for name, text in parts.items()}

    def _key(self, more_parts: dict[str, str]) -> Key:
        return Key(self._parts | more_parts, toolchain=self._toolchain.identity)

    def _find_output(self, key: Key) -> Claim:
        sources = self._kept_source.values
        return ADAPTER.find(Query(key, self._name, details=self._details, sources=sources, comparable=self._comparable))

    def _key_of_output(self, manifest: Manifest, states: dict[str, str]) -> Key:
        parts = {"headers key": _digest_of(states)}
        if manifest.tested:
            parts["tested key"] = _digest_of({name: states[name] for name in manifest.tested})
        if paths := self._states.paths(manifest.held):
            parts["held paths key"] = _digest_of(paths)
        if twins := self._states.twins(manifest, states):
            parts["twin headers key"] = _digest_of(twins)
        return self._key(parts)

    def _leads_to_output(self, stored: Entry) -> bool:
        """Looks for the output that a manifest's files give as they are now."""
        self._manifest = unpacked(stored.binary)
        states = self._states.of(self._manifest)
        output = self._find_output(self._key_of_output(self._manifest, states))
        if output.is_cached or output.reason or self._output is None:
            self._output = output
        if not output.is_cached and "headers" not in self._details:
            # For the explanation of a miss.
            self._details.update(self._described(self._manifest, states))
        return output.is_cached

    def _comparable(self, entry: Entry) -> dict[str, bytes] | None:
        """Gives `run --verify` the parts of the entry that was found, or of the new build, without its messages."""
        stored = self._output.set_aside if self._output else None
        assert stored is not None
        folders = {
            form(path) for path in ("", *self._places.folders.values()) for form in (os.path.abspath, os.path.realpath)
        }
        folders |= set(filter(os.path.isabs, self._places.folders.values()))
        fresh = content_at(self._command.output) or b""
        return comparing.parts_to_compare(stored.binary, fresh, self._command.source, folders)(entry.binary)

    def _replay(self, entry: Entry) -> None:
        entry.write_to(self._command.output)
        if self._manifest:
            self._write_depfile(list(map(self._places.spelled, self._manifest.listed)), self._manifest)
        spellings = json.loads(entry.files[_SPELLINGS]) if _SPELLINGS in entry.files else {}
        ours = {os.fsencode(theirs): os.fsencode(self._places.path(name)) for theirs, name in spellings.items()}
        messages = [entry.files.get(stream, b"") for stream in ("stdout", "stderr")]
        if ours:
            paths = re.compile(rb"%s(?:%s)(?=[:(,])" % (_START_OF_A_PATH, b"|".join(map(re.escape, ours))))
            messages = [paths.sub(lambda path: ours[path[0]], text) for text in messages]
        self.status = 0
        _print(*messages)

    def _compile(self, manifests: Claim, claim: Claim) -> None:
        command, places = self._command, self._places
        written = [command.output, *(command.dependencies[:1] if command.dependencies else ())]
        folders = [*places.folders.values(), *places.missing_folders, *map(os.path.dirname, written), "."]
        # The headers are not known yet. The source is, and a tool may have written it only just now.
        source = places.path(places.source)
        with (
            tempfile.TemporaryDirectory(prefix="kernelcache-cc-") as scratch,
            watch.Watch({source: disk.status_of(source)}, folders) as watching,
        ):
            # Always -MD: -MMD would leave out the headers of -isystem.
            rules = os.path.join(scratch, "depfile")
            assembling = assembler.Assembler(command, self._toolchain, scratch)
            ours = [*assembling.options(), "-MD", "-MF", rules, "-MT", depfile.TARGET]
            status, stdout, stderr = _run([command.compiler, *command.arguments, *ours])
            if status == 0:
                listed = depfile.read(rules)
                # With the system's headers, until the manifest has said which those are.
                self._write_depfile(listed, None)
            self.status = status
            _print(stdout, stderr)
            if status != 0:
                return
            try:
                manifest = self._survey(listed, assembling)
                states = States(self._places).of(manifest)
                if changed := self._changed(watching, manifest, states):
                    raise Uncacheable(f"{changed} may have changed during the compile", Cause.CHANGED_INPUT)
            except Uncacheable as reason:
                claim.bypass(reason)
                manifests.bypass(reason)
            else:
                self._publish(claim, listed, manifest, states, {"stdout": stdout, "stderr": stderr})
                # Last, so that those who wait for it find the output. The compile's time is the output's alone.
                manifests.publish(manifest.packed(), seconds=0.0)

    def _survey(self, listed: list[str], assembling: "assembler.Assembler") -> Manifest:
        """Works out all that decided the compile that has just ended. Raises Uncacheable."""
        macros = survey.read_repeatable(self._macros, "an option")
        surveyed = survey.Survey(self._places, listed, macros, is_nvcc=self._command.is_nvcc)
        manifest = surveyed.manifest()
        self._write_depfile(listed, manifest)
        texts = held_paths.Texts(self._places, surveyed.files(), macros)
        texts.check_for_a_pasted_clock()
        assembling.check(has_own_assembly=texts.has_own_assembly())
        return manifest._replace(held=texts.held(self._command.output))

    def _changed(self, watching: "watch.Watch", manifest: Manifest, states: dict[str, str]) -> str | None:
        """Returns an input that may have changed since the key was made."""
        places = self._places
        if content_at(self._command.source) != self._source:
            return self._command.source
        if folder := places.changed_folder():
            return folder
        names = [*manifest.read, *(name for name in manifest.sought if states[name] == "file")]
        found = {places.path(name): disk.status_of(places.path(name)) if states[name] else None for name in names}
        asked = [*map(places.path, manifest.tested), *places.missing_folders] if manifest.tested else []
        return watching.changed(found, asked)

    def _publish(
        self, claim: Claim, listed: list[str], manifest: Manifest, states: dict[str, str], messages: dict[str, bytes]
    ) -> None:
        command = self._command
        files = {stream: text for stream, text in messages.items() if text}
        said = b"".join(files.values())
        if spellings := {path: name for path, name in zip(listed, manifest.listed) if os.fsencode(path) in said}:
            files[_SPELLINGS] = json.dumps(spellings).encode()
        output = NamedFile(command.output)
        contents = {BINARY: output if len(output) > MAX_IN_MEMORY else output.read(), **files, **self._kept_source}
        details = self._details | self._described(manifest, states)
        entry = entry_of(self._key_of_output(manifest, states), contents, details=details, built_for=self._target())
        claim.publish(entry, own_key=True)

    def _write_depfile(self, paths: list[str], manifest: Manifest | None) -> None:
        if wanted := self._command.dependencies:
            if manifest and not wanted.with_system_headers:
                left_out = set(manifest.system)
                paths = [path for path, name in zip(paths, manifest.listed) if name not in left_out]
            source = self._command.source.removeprefix("./")
            depfile.write(wanted, [source, *(path for path in paths if path.removeprefix("./") != source)])

    def _described(self, manifest: Manifest, states: dict[str, str]) -> dict[str, str]:
        """Lists the headers that are there, with enough of each digest to show a change, and the paths in the key."""
        headers = {name: state[:8] for name, state in sorted(states.items()) if state and name != self._places.source}
        paths = self._states.paths(manifest.held)
        return {"headers": as_lines(headers)} | ({"held paths": encodable(as_lines(paths))} if paths else {})

    def _target(self) -> str:
        """Returns the GPU that it is built for, if there is exactly one."""
        targets = set(re.findall(r"^ptxas .*?-arch=(sm_\w+)", "\n".join(self._toolchain.commands), re.MULTILINE))
        return targets.pop() if len(targets) == 1 else ""


def run_as_it_is(words: list[str]) -> int:
    """Runs a compiler with no cache, passes on its messages, and returns its status."""
    status, stdout, stderr = _run(words)
    _print(stdout, stderr)
    return status


def _run(words: list[str]) -> tuple[int, bytes, bytes]:
    """Runs the compiler, which gets the signals that would end this process, and make's descriptors."""
    process: subprocess.Popen[bytes] | None = None
    # Those that come while it is being started.
    early: list[int] = []

    def pass_on(number: int, _: object) -> None:
        if process:
            process.send_signal(number)
        else:
            early.append(number)

    numbers = [
        each for each in (signal.SIGTERM, signal.SIGHUP, signal.SIGINT) if signal.getsignal(each) != signal.SIG_IGN
    ]
    previous = {number: signal.signal(number, pass_on) for number in numbers}
    try:
        with subprocess.Popen(words, stdout=subprocess.PIPE, stderr=subprocess.PIPE, close_fds=False) as process:
            for number in early:
                process.send_signal(number)
            stdout, stderr = process.communicate()
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
    return process.returncode, stdout, stderr


def _print(stdout: bytes, stderr: bytes) -> None:
    for stream, text in ((sys.stdout, stdout), (sys.stderr, stderr)):
        if text and stream:
            stream.buffer.write(text)
            stream.flush()


def _digest_of(texts: dict[str, str]) -> str:
    return digest(os.fsencode("\0".join(map("\0".join, texts.items()))))


def _implied_options(commands: list[str], given: Sequence[str]) -> str:
    """Lists the words that the compiler adds to its commands."""
    # The later words of a given value would stand here without the name that shows it to be a secret.
    later = {word.strip(_QUOTING) for option in given for word in option.split()[1:]}
    words = (word for line in commands for word in line.split()[1:])
    implied = (word for word in words if word not in given and word.strip(_QUOTING) not in later)
    return encodable("\n".join(dict.fromkeys(implied)))
