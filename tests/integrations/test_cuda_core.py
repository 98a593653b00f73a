import pytest

import kernelcache as kc
from kernelcache.integrations.cuda_core import ProgramCache
from tests.artifacts import entry, record_files
from tests.processes import run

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
