import os
import re
import shutil
import subprocess
import sys

import pytest

from kernelcache.cli.main import main
from kernelcache.settings.settings import SETTINGS
from tests.processes import ROOT, TIMEOUT, run
from tools import reference

PAGES = [*sorted(ROOT.glob("*.md")), *sorted((ROOT / "docs").rglob("*.md"))]
# tests/integrations/test_adapters.py runs the adapter's test, and tests/auto the lines for Ray.
NOT_RUN_HERE = (ROOT / "docs/adapters.md", ROOT / "docs/guides/clusters.md")
# Stands for examples/train_mlp.py, which has seven kernels. The test of the CI recipe prewarms the example itself.
ONE_KERNEL = """
import sys, numpy as np, kernelcache as kc

@kc.jit
def train_step(x):
    return x + x

train_step.compile(np.ones(3, "float32"), target=sys.argv[-1] if "--compile-only" in sys.argv else "cpu")
"""


@pytest.mark.parametrize(
    "page",
    [page for page in PAGES if "```python" in page.read_text() and page not in NOT_RUN_HERE],
    ids=lambda page: page.name,
)
def test_the_examples_run(folder, page):
    code = "".join(re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL))
    assert run(code + "print(json.dumps([kc.stats().compiles > 0, kc.stats().errors]))") == ([True, 0], "")


def run_guide(name, folder):
    """Runs a guide's commands in a folder that has a train.py, and returns what they printed."""
    script = "".join(re.findall(r"```sh\n(.*?)```", (ROOT / f"docs/guides/{name}.md").read_text(), re.DOTALL))
    # A busy test machine must not pass for a slow remote.
    variables = {"PATH": f"{os.path.dirname(sys.executable)}:{os.environ['PATH']}", "KERNELCACHE_REMOTE_TIMEOUT": "30"}
    options = {"env": os.environ | variables, "capture_output": True, "text": True, "timeout": TIMEOUT}
    done = subprocess.run(["bash", "-ec", script], cwd=folder, **options)
    assert done.returncode == 0, done.stderr
    return done.stdout + done.stderr


@pytest.mark.slow
def test_the_first_guide_gets_the_example_warm_on_a_second_node(folder, tmp_path):
    shutil.copy(ROOT / "examples/train_mlp.py", tmp_path / "train.py")
    assert "7 hits, 0 misses" in run_guide("share", tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("guide", "expected"),
    [("prewarm", "1 hit, 0 misses"), ("inspect", "float32[i0] -> float64[i0]"), ("fleet", ": it overflows in float16")],
)
def test_the_commands_of_a_guide_run(folder, tmp_path, guide, expected):
    (tmp_path / "train.py").write_text(ONE_KERNEL)
    assert expected in run_guide(guide, tmp_path)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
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


def test_the_docs_that_the_code_names_exist():
    files = [file for top in ("kernelcache", "tests", "tools") for file in (ROOT / top).rglob("*.py")]
    named = {name for file in files for name in re.findall(r"\bdocs/[\w/-]+\.md", file.read_text())}
    assert [name for name in named if not (ROOT / name).exists()] == []


def test_the_tables_of_commands_and_public_names_are_current():
    for path, text in reference.pages().items():
        assert path.read_text() == text, "run `python tools/reference.py`"


def test_every_setting_is_documented():
    page = (ROOT / "docs/settings.md").read_text()
    assert [each.variable for each in SETTINGS.values() if f"`{each.variable}`" not in page] == []


def test_the_manual_stays_short():
    assert sum(page.stat().st_size for page in PAGES) <= 140_000
