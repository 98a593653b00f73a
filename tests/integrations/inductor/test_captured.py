"""The description of foreign Python by its content, which rests on bytecode. It needs no torch."""

import pytest

from kernelcache.errors import Uncacheable
from kernelcache.integrations.inductor.proof.captured import Describer

pytestmark = pytest.mark.interpreter

WAYS = {
    "a constant": "def f(): return {}",
    "a global": "G = {}\ndef f(): return [G for _ in 'a']",
    "a default": "def f(*, g={}): return g",
    "a closure": "f = (lambda g: lambda: g)({})",
    "a helper": "import functools\n@functools.cache\ndef h(): return {}\ndef f(): return h()",
    "a class": "class C:\n    g: int = {}\n    def __call__(self): return self.g\nf = C()",
    "a slot": "class C:\n    __slots__ = ('g',)\nf = C()\nf.g = {}",
    "a set": "def f(x): return x in {{'a', 'b', {}}}",
}


def described(source, path="job.py"):
    names = {"__name__": "job"}
    exec(compile(source, path, "exec"), names)
    return Describer(lambda _: False, lambda _: None).text_of(names["f"])


@pytest.mark.parametrize("way", WAYS)
def test_a_value_counts_however_it_is_reached_and_a_path_or_a_line_number_does_not(way):
    source = WAYS[way].format(1000)
    assert described(source) == described(f"\n\n{source}", "elsewhere/job.py")
    assert described(source) != described(WAYS[way].format(2000))


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("import os\ndef f(): return os.environ['A']", "os"),
        ("def f():\n    import time\n    return time.time()", "time"),
        ("def f(): return open('a').read()", "differ from run to run"),
        ("G = (each for each in 'ab')\ndef f(): return next(G)", "generator"),
    ],
)
def test_code_that_can_read_anything_else_is_refused(source, cause):
    with pytest.raises(Uncacheable, match=cause):
        described(source)
