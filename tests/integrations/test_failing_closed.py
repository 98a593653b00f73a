"""After an adapter's fault, its process shares nothing of that origin."""

import sys

import pytest

import kernelcache as kc
from tests.artifacts import key
from tests.processes import PRELUDE, finish, run, start

pytestmark = pytest.mark.interpreter

FAULT = """

cache, adapter = kc.Cache(), kc.Adapter("mylib")

def ours(name, **options):
    return kc.Entry(key(name), binary(name), origin="mylib", **options)

def claim(name, **options):
    return cache.claim(key(name), origin="mylib", **options)

def fail():
    adapter.fail(RuntimeError("its seam has moved"))
"""


def test_nothing_is_served_or_published_by_any_way_in(folder):
    code = """
for role in ("kernel", "tuning", "memo"):
    cache.insert(ours(role, role=role)), adapter.cache.insert(ours(role, role=role))
cache.insert(entry("another origin's"))
open_before = claim("open")
fail()
if child := os.fork():
    assert os.waitpid(child, 0)[1] == 0
for each in (cache, kc.Cache(strict=True)):
    for role in ("kernel", "tuning", "memo"):
        late = each.claim(key(role), origin="mylib", role=role)
        assert late.entry is None and key(role) not in each and key(role) not in adapter.cache
        assert late.publish(b"new").binary == b"new"
assert cache.get(key("kernel")) is None and cache.get(key("another origin's"))
assert open_before.publish(b"new").binary == b"new"
cache.insert(ours("inserted")), adapter.cache.insert(kc.Entry(key("kernel"), b"new", origin="mylib"), replace=True)
cache.get_or_compile(key("unnamed"), lambda: ours("unnamed"))
assert adapter.is_closed and not kc.Adapter("other").is_closed
if child:
    print(json.dumps([kc.stats().bypassed, kc.stats().compiles]))
"""
    (bypassed, compiles), warnings = run(FAULT + code)
    assert (bypassed, compiles) == (4, 0)
    assert warnings.count("its seam has moved") == 1
    cache = kc.Cache()
    assert len(cache) == 4
    assert all(cache.get(key(role)).binary != b"new" for role in ("kernel", "tuning", "memo"))


def test_nobody_waits_for_a_claim_that_was_open_at_the_fault(folder):
    first = start(FAULT + "held = claim('a'); fail(); print(0, flush=True); sys.stdin.readline()")
    first.stdout.readline()
    assert run(FAULT + "claim('a').publish(b'')", env={"KERNELCACHE_MAX_WAIT": 5}) == (None, "")
    finish(first)


def test_a_job_whose_adapter_failed_does_not_pass_for_warm(folder, cli):
    kc.Cache().insert(kc.Entry(key("a"), b""))
    printed = cli("run", "--require-warm", "--", sys.executable, "-c", PRELUDE + FAULT + "claim('a'), fail()", status=1)
    assert "1 hit, 0 misses, 1 error" in printed
    assert "its seam has moved" in cli("report", "--json")["not_covered_because"]["mylib"]


@pytest.mark.parametrize(("last", "error"), [((dict, "moved"), kc.NotRecognised), ((dict, "get"), TypeError)])
def test_seams_are_patched_all_or_not_at_all(last, error):
    class Base:
        def inherited(self):
            return "the library's"

    class Library(Base):
        @staticmethod
        def own():
            return "the library's"

    seams = [(Library, "own"), (Library, "inherited"), last]
    with pytest.raises(error):
        kc.Adapter("mylib").wrap(*((*each, lambda original, *rest, **more: "ours") for each in seams))
    assert Library().own() == Library().inherited() == "the library's"
    assert "inherited" not in vars(Library)


def test_a_parameter_that_is_not_known_is_refused_and_a_compiled_function_is_wrapped():
    class Library:
        compiled = staticmethod(max)

        def build(self, level=2, prelude=None):
            return "the library's"

    def ours(original, *arguments, **options):
        return "ours"

    with pytest.raises(kc.NotRecognised, match=r"Library\.build"):
        kc.Adapter("mylib").wrap((Library, "build", ours, {"self", "level"}))
    kc.Adapter("mylib").wrap(
        (Library, "build", ours, {"self", "level", "prelude", "other"}), (Library, "compiled", ours)
    )
    assert Library().build() == Library.compiled(1, 2) == "ours"
