"""A pin of a torch.compile job holds every level that a fresh node asks for."""

import pytest

from tests.integrations.inductor.torch_nodes import ForkedNode

pytestmark = pytest.mark.slow

JOB = """
def kept(x):
    return x.sin().sum()

def other(x):
    return x.sin().sum(0)

with torch.no_grad():
    for name in sys.argv[1:]:
        torch.compile(globals()[name])(torch.ones(8, 8))
"""


def test_a_pin_of_the_top_level_leaves_a_fresh_node_warm(tmp_path, folder, cli, monkeypatch):
    def run(node, *functions):
        return ForkedNode(tmp_path / node, JOB, remote=tmp_path / "remote").run_reported(*functions)[1]

    def listed(*options):
        return {row["id"]: row["name"] for row in cli("ls", "--all", "--json", *options)}

    run("first", "kept", "other")
    monkeypatch.setenv("KERNELCACHE_REMOTE", str(tmp_path / "remote"))
    cli("pin", "by name", "--name", "kept (autograd)")
    cli("prune", "--remote", "--max-size", 1)
    left = listed("--remote")
    assert not any("other" in name for name in left.values())
    report = run("fresh", "kept")
    assert (report["verdict"], report["hits"]) == ("warm", 3)
    assert listed("--remote") == left
    cli("pin", "by run", "--run", report["id"])
    assert listed("--pin", "by run") == left
