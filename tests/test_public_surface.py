"""Pins all that programs may rely on. A released line of public_surface.txt goes only with an upgrade step."""

import inspect
import re
from pathlib import Path

import click

import kernelcache as kc
from kernelcache.cli.main import main
from kernelcache.integrations.cuda_core import ProgramCache
from kernelcache.integrations.registry import ENTRY_POINT_GROUP
from kernelcache.integrations.triton import TritonCacheManager
from kernelcache.server import app
from kernelcache.server.access import Tokens
from kernelcache.settings.folder import choose_folder
from kernelcache.settings.settings import SETTINGS, read_settings
from kernelcache.storage.local.opening import store_in
from tests.artifacts import entry, key

PINNED = Path(__file__).with_name("public_surface.txt")


def parameters(name, function):
    """One line for each parameter, so that a new one changes no other's line."""
    for position, each in enumerate(inspect.signature(function).parameters.values()):
        place = "keyword" if each.kind is each.KEYWORD_ONLY else f"{each.kind.description} {position}"
        default = each.default.__name__ if inspect.isfunction(each.default) else repr(each.default)
        yield f"{name}({each.name}{'' if each.default is each.empty else f'={default}'}): {place}"


def python_names():
    adapters = {
        "integrations.cuda_core.ProgramCache": ProgramCache,
        "integrations.triton.TritonCacheManager": TritonCacheManager,
    }
    for name, value in ({name: getattr(kc, name) for name in kc.__all__} | adapters).items():
        yield f"kc.{name}"
        if not inspect.isclass(value):
            yield from parameters(f"kc.{name}", value)
            continue
        yield from (f"kc.{name} is a {base.__name__}" for base in value.__mro__[1:] if issubclass(base, Exception))
        # Users get these from kernelcache, and never make one.
        if name not in ("Claim", "Executable", "Jitted", "Module") and not issubclass(value, Exception):
            yield from parameters(f"kc.{name}", value)
        for member, attribute in vars(value).items():
            if not member.startswith("_") or re.fullmatch("__(enter|exit|len|contains|call|[gs]etitem)__", member):
                yield f"kc.{name}.{member}"
                if inspect.isfunction(attribute) and not member.startswith("_"):
                    yield from parameters(f"kc.{name}.{member}", attribute)


def commands():
    for name, command in {"": main, **main.commands}.items():
        yield f"kernelcache {name}".strip()
        for each in command.params:
            takes = "" if getattr(each, "is_flag", False) else " VALUE"
            words = (
                [f"{flag}{takes}" for flag in each.opts]
                if isinstance(each, click.Option)
                else [each.make_metavar(None)]
            )
            yield from (" ".join(["kernelcache", *name.split(), word]) for word in words)


def json_keys(cli):
    cli("run", "--", "true")
    kc.Cache().insert(entry("a")), kc.Cache().insert(entry("a", toolchain="other"))
    for words in (
        ["report"],
        ["runs"],
        ["stats"],
        ["ls"],
        ["why"],
        ["show", key("a").id],
        ["verify"],
        ["prune", "--name", "a"],
        ["doctor"],
    ):
        printed = cli(*words, "--json")
        for name, value in (printed[0] if isinstance(printed, list) else printed).items():
            yield f"{words[0]} --json: {name}"
            if (words[0], name) in (("doctor", "store"), ("doctor", "machine"), ("why", "differences")):
                yield from (
                    f"{words[0]} --json: {name}.{inner}" for inner in (value[0] if isinstance(value, list) else value)
                )


def routes(folder, monkeypatch):
    monkeypatch.setattr(app, "_guarded", lambda unguarded, *_: unguarded)
    service = app.make_app(store_in(choose_folder(str(folder))), read_settings(), Tokens(None, None), 1)
    return (f"{method} {route.path}" for route in service.routes for method in route.methods)


def test_the_public_surface_is_the_pinned_one(folder, cli, monkeypatch):
    settings = [f"{setting.variable}, by default {setting.default!r}" for setting in SETTINGS.values()]
    found = {*python_names(), *commands(), *settings, *json_keys(cli), *routes(folder, monkeypatch)}
    found.add(f"entry points: {ENTRY_POINT_GROUP}")
    pinned = set(PINNED.read_text().splitlines())
    assert sorted(pinned - found) == [], "these were promised, and are gone"
    assert sorted(found - pinned) == [], "these are new; pin them if they are meant to be public for good"
