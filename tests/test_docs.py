import os
import re
import shutil
import subprocess
import sys

import pytest

import kernelcache as kc
from kernelcache.cli.main import main
from kernelcache.settings.settings import SETTINGS
from tests.processes import ROOT, TIMEOUT, run

PAGES = [*sorted(ROOT.glob("*.md")), *sorted((ROOT / "docs").rglob("*.md"))]
# The adapter is a package, which tests/integrations/test_adapters.py installs. test_format.py runs the schema's.
NOT_RUN_HERE = (ROOT / "docs/adapters.md", ROOT / "cache_schema.md")


@pytest.mark.parametrize(
    "page",
    [page for page in PAGES if "```python" in page.read_text() and page not in NOT_RUN_HERE],
    ids=lambda page: page.name,
)
def test_the_examples_run(folder, page):
    code = "".join(re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL))
    assert run(code + "print(json.dumps([kc.stats().compiles > 0, kc.stats().errors]))") == ([True, 0], "")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("guide", "expected"),
    [("share", "7 hits, 0 misses"), ("prewarm", "7 hits, 0 misses"), ("inspect", "float32[i0, i1] -> float64[i0, i1]")],
)
def test_the_commands_of_a_guide_run(folder, tmp_path, monkeypatch, guide, expected):
    shutil.copy(ROOT / "examples/train_mlp.py", tmp_path / "train.py")
    monkeypatch.setenv("PATH", os.path.dirname(sys.executable), prepend=os.pathsep)
    # A busy test machine must not pass for a slow remote.
    monkeypatch.setenv("KERNELCACHE_REMOTE_TIMEOUT", "30")
    script = "".join(re.findall(r"```sh\n(.*?)```", (ROOT / f"docs/guides/{guide}.md").read_text(), re.DOTALL))
    done = subprocess.run(["bash", "-e", "-c", script], cwd=tmp_path, capture_output=True, text=True, timeout=TIMEOUT)
    assert done.returncode == 0, done.stderr
    assert expected in done.stdout + done.stderr


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_command_in_a_page_has_only_options_that_exist(page):
    for name, rest in re.findall(r"(?m)(?:^|\$ |`|run: )kernelcache ([a-z]+)\b([^`#\n]*)", page.read_text()):
        # A sentence may start with the project's name.
        if name in main.commands:
            options = {word for each in main.commands[name].params for word in each.opts}
            assert set(re.findall(r" (--?[a-z][\w-]*)", rest.partition(" -- ")[0])) <= options, f"{name}{rest}"


def anchors_in(page):
    headings = re.findall(r"(?m)^#+ (.*)", page.read_text())
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_links_lead_somewhere():
    links = [
        (page, *link) for page in PAGES for link in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text())
    ]
    assert links
    targets = [(page.parent / path if path else page, anchor) for page, path, anchor in links]
    assert [path for path, _ in targets if not path.exists()] == []
    assert [(path.name, anchor) for path, anchor in targets if anchor and anchor not in anchors_in(path)] == []


def test_every_public_name_is_documented():
    assert [name for name in kc.__all__ if f"`kc.{name}" not in (ROOT / "docs/api.md").read_text()] == []


def test_every_command_and_setting_is_documented():
    assert [name for name in main.commands if f"| `{name}" not in (ROOT / "docs/cli.md").read_text()] == []
    assert [each for each in SETTINGS.values() if each.variable not in (ROOT / "docs/cache.md").read_text()] == []
