"""What `run --verify` compares of NVRTC's cubins."""

import kernelcache as kc
from kernelcache.compilers.nvrtc.repeatable import repeatable_parts
from tests.processes import run

JOB = """
os.chdir(sys.argv[1])
data = "__constant__ int table[] = {%s};" % sys.argv[3]
kernel = "__global__ void k(int* p) { *p = table[*p] + %s; }" % sys.argv[2]
builds = [(data + kernel, "-lineinfo"), (data + kernel, "-G"), ("namespace { %s }" % (data + kernel), "")]
entries = [
    kc.compile_cuda(source, options=options, target=target, cache=kc.Cache(disable=True))
    for source, options in builds for target in ("sm_80", "sm_100")
]
print(json.dumps([each.binary.hex() for each in entries]))
"""


def parts_of(binary):
    return repeatable_parts(kc.Entry(kc.Key({}), binary))


def test_builds_with_paths_and_one_off_names_compare_by_their_code_and_data(tmp_path):
    (tmp_path / "other").mkdir()
    variants = [(tmp_path, 1, 1), (tmp_path / "other", 1, 1), (tmp_path, 2, 1), (tmp_path, 1, 2)]
    for builds in zip(*(map(bytes.fromhex, run(JOB, *each)[0]) for each in variants)):
        first, again, other_code, other_data = map(parts_of, builds)
        assert builds[0] != builds[1]
        assert first == again
        assert first not in (other_code, other_data)


def test_a_path_in_its_data_or_in_ptx_is_not_repeatable():
    with_path = kc.compile_cuda('__device__ char file[] = "/some/where/k.cu";', target="sm_90")
    assert repeatable_parts(with_path) is None
    assert parts_of(b'.version 9.0\n\t.file\t1 "k.cu"') is None
    assert parts_of(b".version 9.0\n") == {"binary": b".version 9.0\n"}
