import pytest

from kernelcache.cache import closed_origins


@pytest.fixture(autouse=True)
def _reopened():
    """An adapter's fault closes its origin for the life of a process, which here is that of many tests."""
    yield
    closed_origins.closed.clear()
