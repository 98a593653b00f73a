"""KERNELCACHE_AUTO in other installs, under torchrun, in Jupyter, and as docs/guides/clusters.md sets it."""

import json
import re
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

from tests.auto.nodes import AutoNode, summaries_in
from tests.processes import ROOT, TIMEOUT, only_loopback, wait_until

pytestmark = pytest.mark.slow


@pytest.fixture
def node(tmp_path):
    node = AutoNode(tmp_path / "node")
    yield node
    wait_until(lambda: not node.watchers())


def in_the_guide(language):
    return re.search(rf"```{language}\n(.*?)```", (ROOT / "docs/guides/clusters.md").read_text(), re.DOTALL)[1]


@pytest.mark.install
@pytest.mark.parametrize("source", ["wheel", "git", "editable"])
def test_it_works_from_each_kind_of_install_and_goes_with_it(node, tmp_path, source):
    project, venv, uv = tmp_path / "project", tmp_path / "venv", [sys.executable, "-m", "uv", "--quiet"]
    shutil.copytree(ROOT / "kernelcache", project / "kernelcache", ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", ".gitignore"):
        shutil.copy(ROOT / name, project)
    if source == "wheel":
        # By way of the source distribution, as a release is built.
        subprocess.run([*uv, "build", "--python", sys.executable, project], check=True)
    elif source == "git":
        commit = "git init -q && git add . && git -c user.name=a -c user.email=a@example.com commit -qm a"
        subprocess.run(commit, shell=True, cwd=project, check=True)
    wanted = {"wheel": [*project.glob("dist/*.whl")], "git": [f"git+file://{project}"], "editable": ["-e", project]}
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", venv], check=True)
    subprocess.run([*uv, "pip", "install", "--python", venv, "--no-deps", *wanted[source]], check=True)
    # It borrows the dependencies. No .pth file of that folder is read.
    (site,) = venv.glob("lib/*/site-packages")
    (site / "others.pth").write_text(sysconfig.get_path("purelib"))
    node.python = venv / "bin/python"
    output, errors = node.job("use('a'); print(sys.modules['kernelcache'].__file__)")
    assert Path(output).is_relative_to(project if source == "editable" else site)
    assert summaries_in(errors) == ["0 hits, 1 miss"]
    assert [run.state for run in node.runs()] == ["ended"]
    subprocess.run([*uv, "pip", "uninstall", "--python", venv, "kernelcache"], check=True)
    assert node.job("assert not [name for name in sys.modules if 'kernelcache' in name]") == ("", "")


def test_the_ranks_of_torchrun_make_one_run_that_has_its_failure(node):
    code = """
    use(os.environ["RANK"]), open(os.environ["RANK"], "w").close()
    while not (os.path.exists("0") and os.path.exists("1")):
        time.sleep(0.01)
    sys.exit(int(os.environ["RANK"]))
    """
    torchrun = Path(sys.executable).with_name("torchrun"), "--nproc-per-node=2", "--master-addr=127.0.0.1"
    _, errors = node.run(*torchrun, "--master-port=29500", node.script(code), wrapper=only_loopback(), status=1)
    assert summaries_in(errors) == ["0 hits, 2 misses"]
    assert [(run.job, run.launch, run.status) for run in node.runs()] == [("train.py", "torchrun 127.0.0.1:29500", 1)]


def test_a_library_is_cached_as_under_run_and_its_import_starts_nothing(node):
    node.environment["JAX_PLATFORMS"] = "cpu"
    assert node.job("import jax, triton, triton.compiler") == ("", "")
    assert not node.ended_runs()
    node.script("import jax, numpy; jax.jit(lambda x: x + x)(numpy.ones(3))")
    node.run("-m", "kernelcache", "run", "--", sys.executable, "train.py")
    assert summaries_in(node.run("train.py")[1]) == ["1 hit, 0 misses"]


def test_a_notebook_is_one_run_and_its_cells_show_nothing_of_it(node):
    code = f"""
    import json
    from jupyter_client import KernelManager

    manager = KernelManager(transport="ipc", ip="kernel")
    manager.start_kernel(env=os.environ | {{"JPY_SESSION_NAME": "/home/a/study.ipynb"}})
    client, shown = manager.blocking_client(), []
    try:
        client.start_channels(), client.wait_for_ready({TIMEOUT})
        for cell in "from using import *; use('a')", "subprocess.run(child('a')).returncode", "1 / 0", "use('b')":
            client.execute_interactive(cell, output_hook=lambda message: shown.append(message["msg_type"]))
    finally:
        client.stop_channels()
        # A busy machine must not have the kernel killed for being slow.
        manager.shutdown_wait_time = {TIMEOUT}
        manager.shutdown_kernel()
    print(json.dumps([kind for kind in shown if kind not in ("status", "execute_input")]))
    """
    output, errors = node.job(code, wrapper=only_loopback(), HOME=str(node.root))
    assert json.loads(output) == ["execute_result", "error"]
    assert "kernelcache" not in errors
    (run,) = node.ended_runs()
    assert (run.job, run.state, run.status, run.totals[:2]) == ("study.ipynb", "ended", None, (1, 2))


def test_the_guides_lines_for_ray_give_an_existing_clusters_workers_one_run(node, tmp_path):
    work = """
@ray.remote(num_cpus=1)
class Worker:
    def work(self, name):
        use(name), subprocess.run(child(name), cwd={folder!r}, check=True)

workers = [Worker.remote(), Worker.remote()]
ray.get([worker.work.remote(name) for worker, name in zip(workers, "ab")])
ray.shutdown()
while "commands.watching" in subprocess.getoutput("cat /proc/[0-9]*/cmdline | tr -cd a-z."):
    time.sleep(0.1)
"""
    remote = str(tmp_path / "remote")
    lines = in_the_guide("python").replace("/shared/kernels", remote)
    script = node.script(lines + work.format(folder=str(node.root)))
    # Ray ends with the namespace's first process. Its sockets' paths must be short, so it has its own /dev/shm.
    ray = Path(sys.executable).with_name("ray")
    start = f"{ray} get-auth-token --generate >/dev/null && {ray} start --head --node-ip-address=127.0.0.1 --num-cpus=2"
    start += " --include-dashboard=false --disable-usage-stats --object-store-memory=80000000"
    shell = f'mount -t tmpfs none /dev/shm && {start} && "$@"'
    wrapper = [*only_loopback(), "unshare", "--pid", "--kill-child", "--mount-proc", "sh", "-c", shell, "sh"]
    _, errors = node.run(script, wrapper=wrapper, KERNELCACHE_AUTO="", RAY_TMPDIR="/dev/shm", HOME=str(node.root))
    assert "kernelcache" not in errors
    listing = "-m", "kernelcache", "runs", "--remote", "--json"
    (run,) = json.loads(node.run(*listing, KERNELCACHE_REMOTE=remote)[0])
    assert (run["job"], run["state"], run["hits"], run["misses"]) == ("tune", "ended", 2, 2)
    assert re.fullmatch(r"ray 01000000 in session_\S+", run["launch"])


def test_the_guides_job_fits_the_schema_of_kubernetes():
    import kubernetes_validate
    import yaml

    job = yaml.safe_load((ROOT / "examples/deploy/kubernetes-job.yaml").read_text())
    version = kubernetes_validate.latest_version()
    kubernetes_validate.validate(job, version, strict=True)
    job["spec"]["template"]["spec"]["containers"][0]["env"][0]["value"] = True
    with pytest.raises(kubernetes_validate.ValidationError):
        kubernetes_validate.validate(job, version, strict=True)
