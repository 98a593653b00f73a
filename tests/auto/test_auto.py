"""KERNELCACHE_AUTO: real Pythons of this environment, which has kernelcache.pth."""

import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import pytest

import kernelcache as kc
from kernelcache.support.as_typed import SWITCH_WORDS
from tests.auto.nodes import AutoNode, finish, summaries_in
from tests.processes import require_privilege, wait_until

pytestmark = pytest.mark.interpreter

OURS = "import sys; print(sorted(name for name in sys.modules if 'kernelcache' in name))"
# A library that knows nothing of kernelcache, and another package's adapter for it.
LIBRARY = "def build(source):\n    return source.encode()\n"
ADAPTER = """
import kernelcache as kc

def install(tiny):
    build = tiny.build
    tiny.build = lambda source: kc.Cache().get_or_compile(kc.Key({"source": source}, "", "tiny"), lambda: build(source))
"""


@pytest.fixture
def node(tmp_path):
    node = AutoNode(tmp_path / "node")
    yield node
    wait_until(lambda: not node.watchers())


@pytest.fixture
def slurm(tmp_path):
    """The variables of a step of a job that no other test has."""
    return {"SLURM_JOB_ID": str(tmp_path.stat().st_ino), "SLURM_STEP_ID": "0", "SLURM_JOB_NAME": "pretrain"}


def with_adapter(node):
    (info := node.root / "site/tiny-1.0.dist-info").mkdir(parents=True)
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: tiny\nVersion: 1.0\n")
    (info / "entry_points.txt").write_text("[kernelcache.adapters]\ntiny = tiny_adapter:install\n\n[other]\nos = a:b\n")
    (info.parent / "tiny.py").write_text(LIBRARY)
    (info.parent / "tiny_adapter.py").write_text(ADAPTER)
    return str(info.parent)


def counts(runs):
    return [(run.totals.hits, run.totals.misses) for run in runs]


@pytest.mark.parametrize(
    "value", ["", *(word for word, is_on in SWITCH_WORDS.items() if not is_on), " No\r\n", '"False"']
)
def test_turned_off_it_imports_nothing(node, value):
    assert node.run("-c", OURS, KERNELCACHE_AUTO=value) == ("[]\n", "")


@pytest.mark.parametrize(
    ("value", "is_on"), [("TRUE", True), ("\ufeff 'on'\r\n", True), ("y", True), ("\ufeff0", False), ("maybe", False)]
)
def test_the_switch_as_people_type_it(node, value, is_on):
    assert node.run("-c", "import os; print('_KERNELCACHE_ROOT' in os.environ)", KERNELCACHE_AUTO=value) == (
        f"{is_on}\n",
        "",
    )


def test_a_python_that_compiles_nothing_starts_nothing_and_leaves_nothing(node):
    code = """
    assert not {"kernelcache", "numpy"} & set(sys.modules)
    sys.addaudithook(lambda event, _: event in ("subprocess.Popen", "os.fork", "os.posix_spawn") and os._exit(9))
    import kernelcache as kc
    kc.install(), kc.Cache(), kc.stats()
    """
    assert node.job(code) == ("", "")
    assert not node.store.exists()
    assert not list(node.tmp.iterdir())


def test_a_job_is_reported_and_uploaded_by_its_exit_and_prefetched_on_the_next_node(node, tmp_path):
    shared = {"KERNELCACHE_REMOTE": str(tmp_path / "remote"), "KERNELCACHE_LABELS": "team=vision"}
    _, errors = node.job("use('a'), use('b')", "--token", "hunter2-secret", **shared)
    (run,) = node.runs()
    assert (run.job, run.state, run.status, run.labels, run.owed) == ("train.py", "ended", None, {"team": "vision"}, 0)
    assert summaries_in(errors) == ["0 hits, 2 misses"]
    assert not list(node.tmp.iterdir())
    assert not [path for path in tmp_path.rglob("*") if path.is_file() and b"hunter2" in path.read_bytes()]

    other = AutoNode(tmp_path / "other", **shared)
    job = other.start(other.script("use('a'), hold(), use('b')"))
    job.stdout.readline()
    key = kc.Key({"source": "b"}, "sm_90", "nvrtc 13.0")
    wait_until(lambda: any(key.id in name for _, _, names in os.walk(other.store) for name in names))
    wait_until(lambda: [run.state for run in other.runs()] == ["running"])
    assert summaries_in(finish(job)[1]) == ["2 hits, 0 misses"]
    assert len(json.loads(other.run("-m", "kernelcache", "runs", "--remote", "--json")[0])) == 2


def test_another_packages_adapter_is_on(node):
    node.job("import tiny; tiny.build('a')", PYTHONPATH=with_adapter(node))
    assert counts(node.runs()) == [(0, 1)]


@pytest.mark.parametrize(("adapters", "is_set"), [("", True), ("-jax", True), ("Triton, -CC", False)])
def test_the_compilers_variables_are_those_of_run(node, adapters, is_set):
    (nvcc := node.root / "cuda/bin/nvcc").parent.mkdir(parents=True)
    nvcc.touch(0o755)
    code = "import os; print({name: os.environ[name] for name in os.environ if name.startswith(('DG_', 'FLASHI'))})"
    variables = {"CUDA_HOME": str(nvcc.parents[1]), "KERNELCACHE_ADAPTERS": adapters}
    auto, _ = node.run("-c", code, **variables)
    assert auto == node.run("-m", "kernelcache", "run", "--", sys.executable, "-c", code, **variables)[0]
    assert ("DG_JIT_NVCC_COMPILER" in auto) == is_set


def test_children_of_every_kind_make_one_run_with_a_parent_that_compiles_nothing(node):
    code = """
    import multiprocessing
    if __name__ == "__main__":
        subprocess.run(child("a"), check=True)
        subprocess.run(["sh", "-c", '"$@"; exit', "-", *child("a")], check=True)
        for method in "fork", "spawn":
            worker = multiprocessing.get_context(method).Process(target=use, args=[method])
            worker.start(), worker.join()
        open("k.c", "w").write("int k;")
        subprocess.run([os.path.dirname(sys.executable) + "/kernelcache-cc", "gcc", "-c", "k.c"], check=True)
    """
    _, errors = node.job(code)
    assert summaries_in(errors) == ["1 hit, 4 misses"]
    assert [(run.job, run.state) for run in node.runs()] == [("train.py", "ended")]


def test_a_run_goes_on_through_exec_and_ends_with_its_root_and_a_child_that_goes_on_has_another(node):
    code = """
    use("b")
    ready, tell = os.pipe()
    if os.fork():
        os.read(ready, 1)
    else:
        use("c"), os.write(tell, b"."), sys.stdin.readline(), use("d")
    """
    node.script(code, "second.py")
    job = node.start(node.script("use('a'), os.execv(sys.executable, [sys.executable, 'second.py'])"))
    job.wait()
    assert [(run.state, run.totals.misses) for run in node.runs()] == [("ended", 3)]
    assert summaries_in(finish(job)[1]) == ["0 hits, 3 misses", "0 hits, 1 miss"]
    first, second = node.runs()
    assert second.state == "ended"
    assert second.started > first.started + first.seconds


def test_a_child_that_first_compiles_while_its_root_exits_is_not_lost_with_it(node):
    code = """
    from _kernelcache_early.integrations.early import member
    member._leave(), subprocess.run(child("a")), os._exit(0)
    """
    assert summaries_in(node.job(code)[1]) == ["0 hits, 1 miss"]
    assert [run.state for run in node.runs()] == ["ended"]


def test_a_job_that_is_renamed_is_not_lost_under_either_name(node):
    code = """
    import multiprocessing

    def trial():
        os.environ["KERNELCACHE_JOB"] = "trial"
        use("a")

    worker = multiprocessing.get_context("fork").Process(target=trial)
    worker.start(), worker.join(), subprocess.run(child("b"))
    os.environ["KERNELCACHE_JOB"] = "next"
    """
    assert summaries_in(node.job(code)[1]) == ["0 hits, 1 miss"]
    assert sorted((run.job, run.state) for run in node.ended_runs()) == [("train.py", "ended"), ("trial", "ended")]


@pytest.mark.parametrize(("age", "is_counted"), [(600, True), (86_400, False)])
def test_a_run_starts_with_its_root_unless_that_is_old_and_has_the_tracing_before_its_first_lookup(
    node, age, is_counted
):
    code = f"""
    from _kernelcache_early.integrations.early import member
    from kernelcache.events import event, spans
    member._root.started = str(time.monotonic() - {age})
    event.note_span(spans.TRACING, 0.5), use("a"), print(time.time())
    """
    before = time.time()
    used = float(node.job(code)[0])
    (run,) = node.runs()
    assert before <= run.started + 600 * is_counted <= used
    assert used - 5 < run.started + run.seconds <= time.time()
    assert run.spent["tracing"] == pytest.approx(0.5, abs=0.01)


def test_what_a_signal_handler_raises_during_the_join_is_the_jobs(node):
    code = """
    from _kernelcache_early.integrations.early import member

    def preempt(*_):
        raise TimeoutError("preempted")

    signal.signal(signal.SIGTERM, preempt)
    member._WATCHER = f"import os; os.kill({os.getpid()}, {signal.SIGTERM:d})" + member._WATCHER
    use("a"), print("carried on")
    """
    output, errors = node.job(code, status=1)
    assert (output, "TimeoutError: preempted" in errors) == ("", True)
    assert [(run.state, run.status) for run in node.runs()] == [("ended", 1)]


def test_a_summary_that_nobody_reads_does_not_kill_the_job(node):
    node.job("use('a'); signal.signal(signal.SIGPIPE, signal.SIG_DFL); r, w = os.pipe(); os.close(r), os.dup2(w, 2)")
    assert [run.state for run in node.runs()] == ["ended"]


def test_a_build_with_no_python_above_it_is_cached_and_makes_no_runs(node):
    (node.root / "k.c").write_text("int k;")
    launcher = Path(sys.executable).with_name("kernelcache-cc")
    assert node.run(launcher, "gcc", "-c", "k.c") == ("", "")
    assert json.loads(node.run("-m", "kernelcache", "ls", "--json")[0])
    assert not node.ended_runs()


@pytest.mark.parametrize("scheduler", ["slurm", "torchrun", "kubernetes"])
def test_ranks_that_start_together_make_one_run_and_one_summary(node, slurm, scheduler):
    number = slurm["SLURM_JOB_ID"]
    variables, job, launch = {
        "slurm": (slurm, "pretrain", f"slurm {number}"),
        "torchrun": ({"TORCHELASTIC_RUN_ID": number}, "train.py", f"torchrun {number}"),
        "kubernetes": (
            {"KUBERNETES_SERVICE_HOST": "127.0.0.1", "HOSTNAME": f"a{number}-3", "JOB_COMPLETION_INDEX": "3"},
            f"a{number}",
            f"kubernetes a{number}",
        ),
    }[scheduler]
    script = node.script("import kernelcache; hold(), use(os.environ['RANK']), hold()")
    ranks = [node.start(script, RANK=str(rank), **variables) for rank in range(4)]
    for _ in range(2):
        for rank in ranks:
            rank.stdout.readline()
        for rank in ranks:
            print(file=rank.stdin, flush=True)
    assert summaries_in("".join(finish(rank)[1] for rank in ranks)) == ["0 hits, 4 misses"]
    assert [(run.job, run.launch, run.state) for run in node.runs()] == [(job, launch, "ended")]


def test_other_jobs_and_steps_on_a_node_have_runs_of_their_own(node, slurm):
    script = node.script("use('a'), hold()")
    each = [{}, {}, slurm, slurm | {"SLURM_STEP_ID": "1"}, slurm | {"KERNELCACHE_JOB": "eval"}]
    jobs = [node.start(script, **variables) for variables in each]
    for job in jobs:
        job.stdout.readline()
    assert [len(summaries_in(finish(job)[1])) for job in jobs] == [1] * 5
    assert sorted(run.job for run in node.runs()) == ["eval", "pretrain", "pretrain", "train.py", "train.py"]


def test_a_child_that_is_given_a_name_or_a_slurm_job_is_a_job_of_its_own(node, slurm):
    code = f"""
    subprocess.run(child("a"), env=os.environ | {{"KERNELCACHE_JOB": "trial"}})
    subprocess.run(child("b"), env=os.environ | {slurm} | {{"_KERNELCACHE_RUNS": "/on/another/node"}})
    os.environ["KERNELCACHE_JOB"] = "named late"
    use("c"), subprocess.run(child("d"))
    """
    assert len(summaries_in(node.job(code)[1])) == 3
    assert [(run.job, run.totals.misses) for run in node.runs()] == [("named late", 2), ("trial", 1), ("pretrain", 1)]


@pytest.mark.parametrize(
    ("ending", "status", "reported"),
    [
        ("sys.exit(3)", 3, ("ended", None)),
        ("raise KeyboardInterrupt", -2, ("ended", -2)),
        ("import code; code.InteractiveInterpreter().runsource('1 / 0')", 0, ("ended", None)),
        ("sys.excepthook = lambda *_: sys.exit(7); 1 / 0", 7, ("ended", None)),
        ("os.kill(os.getpid(), signal.SIGKILL)", -9, ("lost", None)),
    ],
)
def test_the_status_is_the_jobs_and_is_reported_only_where_it_is_known(node, ending, status, reported):
    node.job(f"use('a')\n{ending}", status=status)
    assert [(run.state, run.status, run.totals.misses) for run in node.ended_runs()] == [(*reported, 1)]
    assert not list(node.tmp.iterdir())


def test_the_watcher_is_no_child_has_none_of_the_jobs_files_and_outlasts_its_signals(node):
    code = """
    os.set_inheritable(os.pipe()[1], True)
    signal.signal(signal.SIGINT, lambda *_: None)
    use("a")
    try:
        os.wait()
    except ChildProcessError:
        hold(), use("b")
    """
    job = node.start(node.script(code))
    job.stdout.readline()
    (watcher,) = node.watchers()
    assert not [link for link in Path(f"/proc/{watcher}/fd").glob("*") if link.is_fifo()]
    assert os.getsid(watcher) != os.getsid(job.pid)
    os.killpg(job.pid, signal.SIGINT)
    for number in (signal.SIGTERM, signal.SIGUSR1, signal.SIGHUP):
        os.kill(watcher, number)
    assert summaries_in(finish(job)[1]) == ["0 hits, 2 misses"]


def test_a_job_whose_watcher_is_killed_goes_on_and_the_next_clears_up(node):
    job = node.start(node.script("use('a'), hold(), use('b')"))
    job.stdout.readline()
    wait_until(node.runs)
    os.kill(*node.watchers(), signal.SIGKILL)
    wait_until(lambda: not node.watchers())
    assert finish(job) == ("", "")
    assert summaries_in(node.job("use('b')")[1]) == ["1 hit, 0 misses"]
    assert [run.state for run in node.runs()] == ["lost", "ended"]
    assert not list(node.tmp.iterdir())


@pytest.fixture
def container():
    """The start of a command that is the first of its processes. All others are killed when it ends."""
    unshare = ["unshare", "--map-root-user", "--pid", "--kill-child", "--mount-proc"]
    require_privilege(shutil.which("unshare") and not subprocess.run([*unshare, "true"]).returncode, "no namespaces")
    return unshare


def test_a_containers_first_process_can_wait_for_all_of_its_children(node, container):
    code = """
    for name in "ab":
        subprocess.run(["sh", "-c", '"$@"; sleep 0.5', "-", *child(name)])
    try:
        while True:
            os.wait()
    except ChildProcessError:
        pass
    """
    node.job(code, wrapper=container)
    assert [(run.state, run.totals.misses) for run in node.runs()] == [("ended", 2)]


def test_a_job_that_drops_root_is_not_lost(node):
    require_privilege(os.geteuid() == 0, "it acts as another user")
    assert summaries_in(node.job("use('a'), os.setuid(65534)")[1]) == ["0 hits, 1 miss"]
    assert [run.state for run in node.runs()] == ["ended"]


def test_a_container_that_ends_with_its_first_process_has_its_report(node, container, tmp_path):
    # Its TMPDIR cannot be written to.
    variables = {"KERNELCACHE_REMOTE": str(tmp_path / "remote"), "TMPDIR": "/proc"}
    # It leaves a child behind that is in the run.
    code = """
    helper = [sys.executable, "-c", "from using import *; use('a'), print(flush=True), signal.pause()"]
    subprocess.Popen(helper, stdout=subprocess.PIPE).stdout.readline()
    """
    assert summaries_in(node.job(code, wrapper=container, **variables)[1]) == ["0 hits, 1 miss"]
    shared = json.loads(node.run("-m", "kernelcache", "runs", "--remote", "--json", **variables)[0])
    assert [(run["state"], run["misses"]) for run in shared] == [("ended", 1)]


@pytest.mark.parametrize("holder", ["another user's", "silent"])
def test_a_socket_of_the_jobs_name_that_is_no_watchers_is_told_nothing(node, holder):
    require_privilege(holder == "silent" or os.geteuid() == 0, "it acts as another user")
    code = """
    from _kernelcache_early.integrations.early import member
    member._MAX_REFUSALS = 3
    print(member._address_of(member._root).hex(), flush=True), sys.stdin.readline(), use("a")
    """
    job = node.start(node.script(code))
    with socket.socket(socket.AF_UNIX) as taken:
        taken.bind(bytes.fromhex(job.stdout.readline()))
        if holder != "silent":
            # A socket belongs to whoever has made it listen.
            listen = "import os, socket; os.seteuid(65534); socket.socket(fileno=0).listen()"
            subprocess.run([sys.executable, "-c", listen], stdin=taken, check=True)
        assert summaries_in(finish(job)[1]) == ["0 hits, 1 miss"]
        if holder != "silent":
            with taken.accept()[0] as connection:
                assert connection.recv(1) == b""


def test_under_run_it_adds_nothing(node):
    node.script("use('a'), subprocess.run(child('b'))")
    _, errors = node.run("-m", "kernelcache", "run", "--", sys.executable, "train.py")
    assert summaries_in(errors) == ["0 hits, 2 misses"]
    assert [run.status for run in node.ended_runs()] == [0]


def test_require_warm_sees_a_child_that_replaces_pythonpath(node):
    site = with_adapter(node)
    (node.root / "shadow").mkdir()
    (node.root / "shadow/sitecustomize.py").touch()
    build = f"{sys.executable} -c 'import tiny; tiny.build(\"{{}}\")'"
    run = "-m", "kernelcache", "run", "--require-warm", "--", "sh", "-c"
    variables = {"KERNELCACHE_AUTO": "", "PYTHONPATH": site}
    children = f"PYTHONPATH=site {build.format('a')} && PYTHONPATH=shadow:site:$PYTHONPATH {build.format('b')}"
    assert summaries_in(node.run(*run, children, status=1, **variables)[1]) == ["0 hits, 2 misses"]


def test_what_the_cache_did_not_see_is_in_the_report_but_a_native_build_starts_no_run(node):
    build = "open('k.c', 'w').write('int k;'), subprocess.run(['gcc', '-c', 'k.c'])\n"
    assert node.job(build) == ("", "")
    assert "not covered: gcc, run by the script" in node.job(build + "use('a')")[1]
    (node.root / "pyopencl.py").write_text("class Program:\n    build = compile = lambda self: None")
    assert node.job("import pyopencl") == ("", "")
    assert "not covered: pyopencl" in node.job("import pyopencl; pyopencl.Program().build()")[1]


@pytest.mark.parametrize("broken", ["xxhash.py", "kernelcache/__init__.py"])
def test_a_kernelcache_that_does_not_import_costs_one_line(node, broken):
    site = Path(with_adapter(node))
    (site / broken).parent.mkdir(exist_ok=True)
    (site / broken).write_text("raise ImportError('broken')")
    output, errors = node.job("import tiny; print(tiny.build('a'))", PYTHONPATH=str(site))
    assert (output, len(errors.splitlines())) == ("b'a'\n", 1)
    assert errors.startswith("kernelcache: ")


def test_a_watcher_that_does_not_start_costs_one_line(node):
    output, errors = node.job("sys.executable = '/no/python'; use('a'), use('b'), print('done')")
    assert (output, len(errors.splitlines())) == ("done\n", 1)
    assert "no run's report" in errors


def test_a_watcher_that_is_too_slow_leaves_no_untrue_report(node):
    code = """
    from _kernelcache_early.integrations.early import member
    member._JOIN_SECONDS = 0.01
    stall = "while not os.path.exists('go'): __import__('time').sleep(0.01)"
    member._WATCHER = member._WATCHER.replace("sys.path +=", stall + "\\nsys.path +=")
    use("a"), open("go", "w").close()
    """
    assert "no run's report" in node.job(code)[1]
    assert not node.ended_runs()


def test_a_servers_children_are_jobs_of_their_own(node):
    node.run(node.script("subprocess.run(child('a')), subprocess.run(child('a'))", "jupyter-lab"))
    assert counts(node.runs()) == [(0, 1), (1, 0)]


def test_the_config_file_holds_for_a_child_in_another_folder(node, tmp_path):
    (node.root / "kernelcache.toml").write_text('job = "from the file"')
    code = (
        f"import tiny; subprocess.run([sys.executable, '-c', 'import tiny; tiny.build(\"a\")'], cwd={str(tmp_path)!r})"
    )
    node.job(code, PYTHONPATH=with_adapter(node))
    assert [run.job for run in node.runs()] == ["from the file"]


def test_doctor_says_whether_it_would_work(cli, monkeypatch, tmp_path):
    assert cli("doctor", "--json")["machine"]["auto"].startswith("works")
    (tmp_path / "_kernelcache_early.py").touch()
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    assert cli("doctor", "--json")["machine"]["auto"].startswith("will not work")
    monkeypatch.setenv("KERNELCACHE_AUTO", "1")
    assert "kernelcache.pth" in cli("doctor", "--json", status=1)["problems"][0]
