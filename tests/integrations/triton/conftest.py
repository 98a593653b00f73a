import itertools
import shutil

import pytest

from tests.integrations.triton.triton_nodes import HERE, TritonNode


@pytest.fixture
def fresh(tmp_path):
    """Makes nodes that share a remote."""
    numbers = itertools.count()

    def make(remote=tmp_path / "remote", **options):
        node = TritonNode(tmp_path / f"node {next(numbers)}", remote=remote, **options)
        for name in ("triton_globals.py", "triton_benchmarks.py"):
            shutil.copy(HERE / name, node.folder)
        return node

    return make
