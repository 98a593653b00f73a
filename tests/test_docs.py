import re

import pytest

from kernelcache.cli.main import main
from kernelcache.settings.settings import SETTINGS
from tests.processes import ROOT, run

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
# Its example is a package, which tests/integrations/test_adapters.py installs and runs.
ADAPTERS = ROOT / "docs/adapters.md"


@pytest.mark.parametrize(
    "page", [page for page in PAGES if "```python" in page.read_text() and page != ADAPTERS], ids=lambda page: page.name
)
def test_the_examples_run(folder, page):
    code = "".join(re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL))
    assert run(code + "print(json.dumps([kc.stats().compiles > 0, kc.stats().errors]))") == ([True, 0], "")


def test_links_lead_somewhere():
    links = [page.parent / link for page in PAGES for link in re.findall(r"\]\((?!http)([^)#]+)", page.read_text())]
    assert links
    assert [link for link in links if not link.exists()] == []


def test_every_command_and_setting_is_documented():
    assert [name for name in main.commands if f"| `{name}" not in (ROOT / "docs/cli.md").read_text()] == []
    assert [each for each in SETTINGS.values() if each.variable not in (ROOT / "docs/cache.md").read_text()] == []
