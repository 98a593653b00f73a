import pytest
from cuda.core import Program, ProgramOptions

import kernelcache as kc
from kernelcache.integrations.cuda_core import ProgramCache
from kernelcache.integrations.startup.sitecustomize import WATCHED_VARIABLE
from tests.artifacts import entry
from tests.nodes import script
from tests.processes import run

pytestmark = pytest.mark.interpreter

FILL = 'extern "C" __global__ void fill(int* p) { *p = 7; }'


def test_the_adapter_conforms(tmp_path):
    job = f"""
import os
from cuda.core import Program, ProgramOptions
from kernelcache.integrations.cuda_core import ProgramCache
cache = ProgramCache() if {WATCHED_VARIABLE!r} in os.environ else None
program = Program("__global__ void k() {{}}", "c++", ProgramOptions(arch="sm_90"))
print(bytes(program.compile("cubin", cache=cache).code))
"""
    kc.check_adapter("cuda.core", script(tmp_path, job), unknown_version=None, compiles_once=False)


def test_a_program_has_a_name_a_target_and_a_time_and_an_error_is_cuda_cores_own(folder, cli, counted):
    errors = []
    for cache in (None, ProgramCache()):
        compiled(FILL, cache)
        with pytest.raises(Exception, match="error") as caught:
            compiled("not CUDA", cache)
        errors.append((caught.type, str(caught.value)))
    assert errors[0] == errors[1]
    (row,) = cli("ls", "--target", "90", "--json")
    assert (row["name"], row["compile_seconds"] > 0, counted("compiles")) == ("fill", True, 1)
    assert "no recipe" in cli("show", row["id"])


def test_strict_mode_refuses_a_miss(folder):
    with pytest.raises(kc.CacheMissError):
        compiled("__global__ void k() {}", ProgramCache(kc.Cache(strict=True)))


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


def test_turned_off_it_leaves_the_folder_alone(folder, monkeypatch):
    monkeypatch.setenv("KERNELCACHE_ADAPTERS", "-cuda.core")
    monkeypatch.setenv("KERNELCACHE_STRICT", "1")
    assert compiled(FILL, ProgramCache())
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
    compiled(FILL, ProgramCache())
    code = """
    from cuda.core import Program, ProgramOptions
    from cuda.core.utils import _program_cache as keys
    from kernelcache.integrations.cuda_core import ProgramCache
    cache = ProgramCache()
    keys.make_program_cache_key = keys.make_program_cache_key.__wrapped__
    Program(sys.argv[1], "c++", ProgramOptions(arch="sm_90")).compile("cubin", cache=cache)
    print(kc.stats().disk_hits)
    """
    hits, warnings = run(code, FILL)
    assert hits == 0
    assert "not recognised" in warnings
