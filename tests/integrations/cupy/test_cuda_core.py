import pytest
from cuda.core import Program, ProgramOptions

import kernelcache as kc
from kernelcache.integrations.cuda_core import ProgramCache
from tests.artifacts import entry, record_files
from tests.processes import finish, race, run, start

pytestmark = pytest.mark.interpreter

JOB = """
    from cuda.core import Program, ProgramOptions
    from kernelcache.integrations.cuda_core import ProgramCache
    program = Program('extern "C" __global__ void fill(int* p) { *p = 7; }', "c++", ProgramOptions(arch="sm_90"))
    code = program.compile("cubin", cache=ProgramCache()).code
    print(json.dumps([bytes(code).hex(), kc.stats().disk_hits, kc.stats().compiles]))
"""


def test_a_program_hits_in_a_new_process_and_a_damaged_one_is_rebuilt(folder, cli):
    (cubin, *cold), warm = run(JOB)[0], run(JOB)[0]
    assert cold == [0, 1]
    assert warm == [cubin, 1, 0]
    assert cubin.startswith(b"\x7fELF".hex())
    (row,) = cli("ls", "--target", "90", "--json")
    assert row["name"] == "fill"
    assert row["compile_seconds"] > 0
    assert "no recipe" in cli("show", row["id"])
    record_files(folder)[0].write_bytes(b"?")
    assert [run(JOB)[0], run(JOB)[0]] == [[cubin, 0, 1], warm]


@pytest.mark.parametrize("options", [{}, {"disable": True}])
def test_it_is_a_mapping_over_its_own_entries_only(folder, options):
    cache = kc.Cache(**options)
    cache.insert(entry("not cuda.core's"))
    with ProgramCache(cache) as programs:
        programs.update({"a": b"1", b"b": bytearray(b"2")})
        programs[b"a"] = memoryview(b"3")
        assert (programs["a"], programs.get("b"), programs.get("c"), len(programs)) == (b"3", b"2", None, 2)
        del programs["b"]
        with pytest.raises(KeyError):
            del programs["b"]
        programs.clear()
        assert (len(programs), programs.get("a"), len(cache)) == (0, None, 1)


BROKEN = """
    from cuda.core import Program, ProgramOptions
    from kernelcache.integrations.cuda_core import ProgramCache
    def outcome(source, cache):
        try:
            code = Program(source, "c++", ProgramOptions(arch="sm_90")).compile("cubin", cache=cache)
            return [type(code).__name__, bytes(code.code).hex()]
        except Exception as error:
            return [type(error).__name__, str(error)]
    cache = ProgramCache()
"""


def test_with_and_without_the_cache_programs_and_errors_are_the_same(folder, cli):
    code = """
    sources = ("__global__ void k() {}", "not CUDA")
    caches = (None, cache, ProgramCache(kc.Cache()))
    print(json.dumps([[outcome(source, each) for source in sources] for each in caches]))
    """
    (without, cold, warm), warnings = run(BROKEN + code)
    assert without == cold == warm
    assert "error" in without[1][1]
    assert warnings == ""
    assert cli("stats", "--json").items() >= {"compiles": 1, "disk_hits": 1}.items()


def test_racing_ranks_get_one_program(folder):
    slow = "cache.__class__.__setitem__ = lambda *a, real=ProgramCache.__setitem__: (time.sleep(1.5), real(*a))\n    "
    results = race(
        [BROKEN + "    " + slow + 'outcome("__global__ void k() {}", cache); print(kc.stats().compiles)'] * 3
    )
    assert any(compiles for compiles, _ in results)
    assert len(kc.Cache()) == 1


def test_a_failed_compile_holds_nobody_up(folder):
    first = start(BROKEN + '    outcome("not CUDA", cache), print(flush=True), sys.stdin.readline()')
    first.stdout.readline()
    assert "error" in run(BROKEN + '    print(json.dumps(outcome("not CUDA", cache)))')[0][1]
    assert first.poll() is None
    finish(first)


def test_turned_off_it_leaves_the_folder_alone(folder):
    assert run(JOB, env={"KERNELCACHE_ADAPTERS": "-cuda.core", "KERNELCACHE_STRICT": 1})[0][0]
    assert not folder.exists()


def compiled(source, cache=None, **options):
    return bytes(Program(source, "c++", ProgramOptions(arch="sm_90", **options)).compile("cubin", cache=cache).code)


@pytest.mark.parametrize(
    "start",
    [
        '#include "n.h"',
        '#include "{folder}/n.h"',
        "#include HEADER",
        '#if __has_include("two")\n#define N 2\n#else\n#define N 1\n#endif',
    ],
)
def test_a_program_that_reads_files_which_the_key_lacks_is_bypassed(folder, tmp_path, monkeypatch, counted, start):
    monkeypatch.chdir(tmp_path)
    source = start.format(folder=tmp_path) + "\n__global__ void k(int* p) { *p = N; }"
    results = []
    for number in (1, 2):
        (tmp_path / "n.h").write_text(f"#define N {number}")
        results.append(compiled(source, ProgramCache(kc.Cache(strict=True)), define_macro='HEADER="n.h"'))
        assert results[-1] == compiled(source, define_macro='HEADER="n.h"')
        (tmp_path / "two").touch()
    assert results[0] != results[1]
    assert (counted("bypassed"), len(kc.Cache())) == (2, 0)


def test_the_clock_is_a_bypass_and_a_comment_is_not(folder, counted):
    compiled("__device__ char built[] = WHEN;", ProgramCache(), define_macro="WHEN=__TIME__")
    compiled('// #include "n.h"\n__global__ void k() {}', ProgramCache(), lineinfo=True, max_register_count=64)
    assert (counted("bypassed"), counted("compiles")) == (1, 1)


def test_nothing_is_shared_if_its_keys_cannot_be_watched(folder):
    run(JOB)
    unwatched = """
    from cuda.core.utils import _program_cache as keys
    from kernelcache.integrations.cuda_core import ProgramCache
    ProgramCache()
    keys.make_program_cache_key = keys.make_program_cache_key.__wrapped__"""
    (_, hits, _), warnings = run(unwatched + JOB)
    assert hits == 0
    assert "not recognised" in warnings
