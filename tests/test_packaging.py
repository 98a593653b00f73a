"""What must be installed: the CUDA extras as a resolver sees them, and the little that the GPU tests need."""

import subprocess
import sys

import pytest

from tests.processes import ROOT, run

# The oldest and the newest torch for each.
BESIDE_TORCH = [("cuda12", "2.7"), ("cuda12", "2.10"), ("cuda13", "2.11"), ("cuda13", "2.13")]
OPTIONAL = ["hypothesis", "obstore", "playwright", "prometheus_client", "redis", "scipy", "starlette", "uvicorn"]


@pytest.fixture
def resolve(tmp_path):
    """Returns the versions that an install would choose. Like pip, it keeps an installed one wherever it may."""

    def versions(*requirements, extra=None, installed=None):
        wanted, chosen = tmp_path / "wanted.in", tmp_path / "chosen.txt"
        wanted.write_text("\n".join(requirements))
        chosen.write_text("".join(f"{name}=={version}\n" for name, version in (installed or {}).items()))
        command = [sys.executable, "-m", "uv", "pip", "compile", "--quiet", "--no-header", "--no-annotate"]
        command += [
            "--python-version",
            "3.12",
            "--python-platform",
            "x86_64-manylinux_2_28",
            "--python",
            sys.executable,
        ]
        command += ["--only-binary", ":all:", "--output-file", chosen, wanted]
        if extra:
            command += [ROOT / "pyproject.toml", "--extra", extra]
        subprocess.run(command, check=True)
        return dict(line.split("==") for line in chosen.read_text().split())

    return versions


def nvidias(versions):
    return {name: version for name, version in versions.items() if name.startswith("nvidia-")}


@pytest.mark.slow
@pytest.mark.install
@pytest.mark.parametrize("major", [12, 13])
def test_an_extra_alone_brings_the_libraries_that_cupy_asks_for(resolve, major):
    ours, cupy = resolve(extra=f"cuda{major}"), f"cupy-cuda{major}x"
    cupys = resolve(f"{cupy}[ctk]=={ours[cupy]}")
    assert nvidias(cupys)
    assert releases(nvidias(ours)) == releases(nvidias(cupys))


def releases(versions):
    """The major versions, which decide the libraries' file names."""
    return {name: version.partition(".")[0] for name, version in versions.items()}


@pytest.mark.slow
@pytest.mark.install
@pytest.mark.parametrize(("extra", "torch"), BESIDE_TORCH)
def test_an_extra_installed_after_torch_or_with_it_shares_its_libraries(resolve, extra, torch):
    alone = resolve(f"torch=={torch}.*")
    after, together = resolve(extra=extra, installed=alone), resolve(f"torch=={torch}.*", extra=extra)
    assert nvidias(alone)
    assert (alone | after).items() >= alone.items()
    assert together["torch"] == alone["torch"]
    assert nvidias(together) == nvidias(alone)


@pytest.mark.slow
def test_the_gpu_tests_are_collected_without_the_optional_packages():
    code = """
    class Hider:
        def find_spec(self, name, *_):
            if name in sys.argv[1:]:
                raise ModuleNotFoundError(name=name)

    import pytest
    sys.meta_path.insert(0, Hider())
    status = pytest.main(["-m", "gpu", "--collect-only", "-q", "-p", "no:hypothesispytest", "-p", "no:cacheprovider"])
    print(int(status))
    """
    assert run(code, *OPTIONAL, cwd=ROOT, prelude="import sys\n")[0] == pytest.ExitCode.OK
