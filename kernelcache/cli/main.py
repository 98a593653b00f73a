"""The `kernelcache` command. Exit status: 0 fine, 1 the job failed or found damage, 2 wrong usage."""

import errno
import os
import re
import signal
import sys
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import cache
from typing import Any

import click

from kernelcache import __version__
from kernelcache.cli.options import directory_option, warn_of_repeat
from kernelcache.errors import ArgumentError, KernelCacheError
from kernelcache.storage.local.connection import DamagedStore
from kernelcache.support.imports import import_now
from kernelcache.support.log import printable

# Each command's module, under the headings of --help. Only the one that is run is imported.
_GROUPS = {
    "Run a job": {"run": "run", "runs": "runs", "report": "runs", "demo": "demo"},
    "Look at a cache": {name: name for name in ("ls", "show", "why", "stats", "doctor")},
    "Make and use bundles": {
        "prewarm": "prewarm",
        "profile": "profile",
        "export": "bundles",
        "import": "bundles",
        "diff": "diff",
    },
    "Share a cache": dict.fromkeys(("push", "pull", "serve", "keygen"), "sharing"),
    "Operate a fleet": {"revoke": "revoke"} | dict.fromkeys(("pin", "unpin", "pins"), "pins"),
    "Look after a cache": {
        "verify": "verify",
        **dict.fromkeys(("prune", "rm", "clear"), "upkeep"),
        "migrate": "migrate",
    },
}
_MODULES = {name: module for group in _GROUPS.values() for name, module in group.items()}
# The \b keeps click from joining the lines.
_EXAMPLES = """\b
Examples:
  kernelcache run -- python train.py
  kernelcache why softmax
  kernelcache ls --origin triton --target H100
  kernelcache prewarm --target A100,H100 -o kernels.kcb -- python train.py
  kernelcache prune --older-than 30d
"""


class _LateCommands(Mapping[str, click.Command]):
    """The commands by name, each imported at its first use."""

    def __getitem__(self, name: str) -> click.Command:
        return _command(name)

    def __iter__(self) -> Iterator[str]:
        return iter(_MODULES)

    def __len__(self) -> int:
        return len(_MODULES)


@cache
def _command(name: str) -> click.Command:
    module = import_now(f"kernelcache.cli.commands.{_MODULES[name]}")
    command: click.Command = getattr(module, "import_" if name == "import" else name)
    return command if name in ("demo", "profile") else directory_option(command)


class _Commands(click.Group):
    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        width = max(map(len, self.commands))
        for heading, names in _GROUPS.items():
            with formatter.section(heading):
                formatter.write_dl(
                    [(f"{name:<{width}}", self.commands[name].get_short_help_str(200)) for name in names]
                )

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        if not ctx.resilient_parsing:
            _warn_of_repeats(self, ctx, args)
        return super().parse_args(ctx, args)

    def resolve_command(self, ctx: click.Context, args: list[str]) -> tuple[Any, Any, list[str]]:
        name, command, rest = super().resolve_command(ctx, args)
        if command and not ctx.resilient_parsing:
            _warn_of_repeats(command, ctx, rest)
        return name, command, rest

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except click.UsageError as error:
            hidden = _without_credentials(error.format_message())
            if hidden == error.format_message():
                raise
            raise click.UsageError(hidden, error.ctx) from None
        except (KernelCacheError, OSError) as error:
            if getattr(error, "errno", None) == errno.EPIPE:
                # As a program that SIGPIPE has ended, and with nothing left to flush at exit.
                os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
                sys.exit(128 + signal.SIGPIPE)
            advice = "; `kernelcache verify --fix` starts a new one" if isinstance(error, DamagedStore) else ""
            failure = click.UsageError if isinstance(error, ArgumentError) else click.ClickException
            raise failure("\n".join(map(printable, _without_credentials(f"{error}{advice}").split("\n")))) from None


def _warn_of_repeats(command: click.Command, parent: click.Context, arguments: list[str]) -> None:
    """Names each option that takes one value and was given several, of which click keeps only the last."""
    # The real parse that follows reports any error.
    with suppress(click.UsageError):
        _, _, given = command.make_parser(click.Context(command, parent, **command.context_settings)).parse_args(
            [*arguments]
        )
        for option, count in Counter(given).items():
            if count > 1 and isinstance(option, click.Option) and not (option.multiple or option.is_flag):
                warn_of_repeat(option.opts[-1])


def _without_credentials(message: str) -> str:
    """An error quotes an argument that is out of place, which may be a remote's URL."""
    return re.sub(r"(?<=\w:/)(/?)\S*@|(?<=password=)[^&\s)]*", lambda match: match[1] or "", message)


@click.group(
    cls=_Commands, commands=_LateCommands(), context_settings={"help_option_names": ["-h", "--help"]}, epilog=_EXAMPLES
)
@directory_option
@click.version_option(__version__, prog_name="kernelcache")
def main() -> None:
    """A persistent cache of compiled GPU kernels, which starts a job warm on a fresh node."""
