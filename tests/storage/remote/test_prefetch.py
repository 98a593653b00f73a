"""Prefetch and jobs' lists, with real servers. Most tests drive `Prefetch` here, as `kernelcache run` does."""

import json
import os
import signal
import subprocess
import sys
import threading
import time
import types
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import msgpack
import pytest

import kernelcache as kc
from kernelcache.entries.entry import NEEDS
from kernelcache.entries.run_entries import JOB_LIST, REMOVALS, REPORT, list_key, run_role_of
from kernelcache.entries.signing import new_key_pair
from kernelcache.settings.address import parse_address
from kernelcache.settings.folder import choose_folder
from kernelcache.settings.settings import read_settings
from kernelcache.storage.local.fetch_lock import UNANSWERED, FetchLock
from kernelcache.storage.local.opening import store_in
from kernelcache.storage.remote import job_lists
from kernelcache.storage.remote.job_lists import JobList, Use
from kernelcache.workflows.run import prefetch
from kernelcache.workflows.sharing.shared_runs import breakers_for
from tests import servers
from tests.artifacts import binary, entry, key, noise, packed
from tests.cli.jobs import RUN
from tests.processes import ROOT, TIMEOUT, finish, run, start, wait_until
from tests.proxy import Proxy
from tests.servers import connect

DAY = 86_400
# Its exit handler is the last to run, and waits until its input is closed.
SLOW_TO_EXIT = """
import atexit, sys
atexit.register(lambda: (sys.stdin.read(), use("b")))
import kernelcache as kc
from tests.artifacts import entry, key
def use(name):
    kc.Cache().get_or_compile(key(name), lambda: entry(name))
use("a")
"""


@pytest.fixture(autouse=True)
def gpus(tmp_path, monkeypatch):
    """Sets what `nvidia-smi` says of this machine's GPUs. At first it has one of sm_90."""
    program = tmp_path / "bin/nvidia-smi"
    program.parent.mkdir()
    monkeypatch.setenv("PATH", str(program.parent), prepend=os.pathsep)

    def set_gpus(*capabilities):
        program.write_text("#!/bin/sh\n" + ("".join(f"echo {each}\n" for each in capabilities) or "exit 9\n"))
        program.chmod(0o755)

    set_gpus("9.0")
    return set_gpus


@pytest.fixture
def shared(tmp_path):
    return str(tmp_path / "shared")


class Run:
    """One run of a job on the node whose cache is in `folder`."""

    def __init__(self, folder, url, job="train", **options):
        self.folder, self.used = folder, []
        self.cache = kc.Cache(folder, remote=url, **options)
        settings = read_settings(directory=folder, remote=url, **options)
        store = store_in(choose_folder(settings.directory))
        (breaker,) = breakers_for(store.folder, settings)
        self.prefetch = prefetch.Prefetch(job, breaker, settings, store, self.used.copy)

    def __enter__(self):
        self.prefetch.start()
        return self

    def __exit__(self, *_):
        self.cache.close()
        self.prefetch.stop()
        self.prefetch.wait()

    def use(self, *names, **options):
        for name in names:
            found = self.cache.get_or_compile(key(name, **options), lambda name=name: entry(name, **options))
            assert found.binary == binary(name)
            self.used.append(found.id)

    def prefetched(self):
        """Waits until no more is being fetched, and returns the ids that wait for a lookup."""
        wait_until(self.prefetch.has_fetched.is_set)
        return {path.name[:64] for path in self.folder.glob("kc-v2/prefetched/*")}


def ids(*names, **options):
    return {key(name, **options).id for name in names}


def listed(url, job="train"):
    return {each.machine: [use.id for use in each.uses] for each in job_lists.read_lists(client(url), job)}


def client(url):
    return connect(url)._remote


def test_a_fresh_node_fetches_ahead_what_the_last_run_used(url, tmp_path, counted, node):
    with node(url) as other_job:
        other_job.insert(entry("unused"))
    with Run(tmp_path / "first", url) as first:
        first.use("a", "b", "c")
    with Run(tmp_path / "second", url) as second:
        assert second.prefetched() == ids("a", "b", "c")
        connect(url).remove(ids("a", "b", "c"))
        second.use("b", "a")
        assert (counted("remote_hits"), counted("compiles")) == (2, 3)
        assert second.prefetched() == ids("c")
    assert second.prefetched() == set()
    assert len(second.cache) == 2
    assert listed(url) == {"sm_90": [key(name).id for name in "bac"]}


def test_siblings_tuning_results_and_other_toolchains_need_no_request(running, tmp_path):
    def job(run):
        with run.cache.claim(key("graph"), accept=lambda each: each.binary == b"guarded") as graph:
            run.used.append((graph.entry or graph.publish(b"guarded")).id)
        for role in ("memo", "tuning"):
            with run.cache.claim(key(role), role=role) as claim:
                run.used.append((claim.entry or claim.publish(b"answer")).id)

    with Proxy(running("redis").port) as proxy:
        url = proxy.url(running("redis").fresh_url())
        with Run(tmp_path / "first", url) as first:
            job(first)
            first.use("a")
        with Run(tmp_path / "second", url, toolchain="any") as second:
            assert len(second.prefetched()) == 4
            assert not kc.Adapter("test", cache=second.cache).revocations_digest
            proxy.reset_counts()
            job(second)
            assert second.cache.get(key("a", toolchain="another")).binary == binary("a")
            assert proxy.sent == 0


def test_lists_are_kept_by_job_and_by_kind_of_machine(shared, tmp_path, gpus):
    for capabilities, job, name in ((["9.0"], "train", "a"), (["8.0", "8.0"], "train", "b"), (["9.0"], "serve", "c")):
        gpus(*capabilities)
        with Run(tmp_path / name, shared, job) as run:
            run.use(name)
    cases = {("9.0",): "a", ("8.0",): "b", ("12.0",): "", ("8.0", "12.0"): "b", (): "ab"}
    for number, (capabilities, names) in enumerate(cases.items()):
        gpus(*capabilities)
        with Run(tmp_path / f"node-{number}", shared) as run:
            assert run.prefetched() == ids(*names)


def test_what_the_store_or_a_bundle_holds_is_not_fetched(shared, tmp_path, cli):
    with Run(tmp_path / "first", shared) as first:
        first.use("a", "b", "c")
    cli("export", tmp_path / "b.kcb", "--name", "b", "--dir", tmp_path / "first")
    kc.Cache(tmp_path / "second").insert(entry("a"))
    with Run(tmp_path / "second", shared, bundles=tmp_path / "b.kcb") as second:
        assert second.prefetched() == ids("c")


def test_a_wrong_list_costs_a_bounded_download_and_evicts_nothing(shared, tmp_path, counted):
    for name in range(60):
        connect(shared).put(key(name).id, packed(kc.Entry(key(name), noise(100_000, name))))
    understated = [Use(each, 1, time.time()) for each in ["0" * 64, *ids(*range(60))]]
    job_lists.add_uses(client(shared), "train", "sm_90", understated, since=0)
    with Run(tmp_path / "node", shared, max_size="1MB") as run:
        run.use("a")
        assert len(run.prefetched()) == 4
    assert (counted("evictions"), counted("errors"), len(run.cache)) == (0, 0, 1)


@pytest.mark.parametrize(
    "rows", [7, [[b"short", 1, 1.0, True]], [[bytes(32), -1, 1.0, True]], [["../" * 10 + "ab", 1, 1, 1]]]
)
def test_a_malformed_list_is_ignored_and_replaced(rows, shared, tmp_path):
    its_key = list_key("train", "sm_90")
    connect(shared).put(its_key.id, packed(kc.Entry(its_key, msgpack.packb(rows))))
    with Run(tmp_path / "node", shared) as run:
        assert run.prefetched() == set()
        run.use("a")
    assert listed(shared) == {"sm_90": [key("a").id]}


def test_only_the_last_runs_are_fetched_and_the_latest_first():
    def chosen(uses, limit=10**9):
        return [use.id for use in job_lists.worth_fetching([JobList("sm_90", uses)], limit)]

    assert chosen([Use(str(age), 1, 100 * DAY - age) for age in range(40)]) == list(map(str, range(16)))
    assert chosen([Use("today", 1, 100 * DAY), Use("friday", 1, 97 * DAY), Use("old", 1, 90 * DAY)]) == [
        "today",
        "friday",
    ]
    assert chosen([Use("a", 6, 1), Use("large", 6, 1), Use("b", 4, 1), Use("pack", 0, 1, False)], 10) == ["a", "b"]


def test_nodes_that_use_the_same_write_once_and_others_add_their_own(shared, tmp_path):
    def written():
        return job_lists.read_list(client(shared), "train", "sm_90").written

    runs = [Run(tmp_path / str(rank), shared) for rank in range(3)]
    with runs[0]:
        runs[0].use("a", "b")
    first = written()
    with runs[1]:
        runs[1].use("a", "b")
    assert written() == first
    with runs[2]:
        runs[2].use("last stage")
    assert set(listed(shared)["sm_90"]) == ids("a", "b", "last stage")


def test_a_jobs_uses_are_sent_while_it_exits_and_later_ones_too(shared, folder, monkeypatch):
    monkeypatch.setenv("KERNELCACHE_REMOTE", shared)
    command = [*RUN[:-1], "--job", "train", "--", sys.executable, "-c", SLOW_TO_EXIT]
    with subprocess.Popen(command, stdin=subprocess.PIPE, cwd=ROOT):
        wait_until(lambda: listed(shared) == {"sm_90": [key("a").id]})
    assert set(listed(shared)["sm_90"]) == ids("a", "b")


def test_a_job_that_never_ends_leaves_a_list(shared, tmp_path, monkeypatch):
    monkeypatch.setattr(prefetch, "FIRST_REPORT_SECONDS", 0.01)
    with Run(tmp_path / "node", shared) as run:
        run.use("a")
        wait_until(lambda: listed(shared) == {"sm_90": [key("a").id]})


@pytest.mark.parametrize("role", ["kernel", "memo", "tuning"])
def test_keys_that_a_job_sets_in_its_code_check_what_was_prefetched(role, shared, tmp_path, counted):
    with Run(tmp_path / "stranger", shared) as stranger:
        stranger.used.append(stranger.cache.claim(key("a"), role=role).publish(b"unsigned").id)
    with Run(tmp_path / "node", shared) as run:
        assert run.prefetched() == ids("a")
        with kc.Cache(run.folder, remote=shared, trusted_keys=new_key_pair()[1]).claim(key("a"), role=role) as claim:
            assert claim.entry is None
    assert counted("refused") == 1


def test_a_damaged_prefetched_entry_is_rebuilt_and_replaced(shared, tmp_path, node):
    with Run(tmp_path / "first", shared) as first:
        first.use("a")
    connect(shared).put(key("a").id, packed(entry("a"))[:-1], replace=True)
    with Run(tmp_path / "second", shared) as second:
        assert second.prefetched() == ids("a")
        second.use("a")
    assert node(shared).get(key("a")).binary == binary("a")


def test_what_a_killed_run_left_is_used_for_a_day_and_then_removed(shared, tmp_path):
    with Run(tmp_path / "first", shared) as first:
        first.use("a", "b")
    with Run(tmp_path / "node", shared) as killed:
        killed.prefetched()
        connect(shared).remove(ids("a", "b"))
        (stale,) = killed.folder.glob(f"kc-v2/prefetched/{key('a').id}*")
        os.utime(stale, (time.time() - 2 * DAY,) * 2)
        with Run(killed.folder, shared, "another job") as later:
            assert later.cache.get(key("a")) is None
            assert later.prefetched() == ids("b")
            assert later.cache.get(key("b"))


def test_a_node_that_cannot_sign_keeps_the_list_and_a_read_only_one_leaves_it_alone(shared, tmp_path):
    private, public = new_key_pair()
    with kc.Cache(tmp_path / "ci", remote=shared, private_key=private) as ci:
        ci.insert(entry("a"))
    with Run(tmp_path / "first", shared, trusted_keys=public) as first:
        first.use("a", "compiled here")
    before = connect(shared).list()
    assert {each.id for each in before if run_role_of(each.id) != JOB_LIST} == ids("a")
    with Run(tmp_path / "second", shared, trusted_keys=public, remote_read_only=True) as second:
        assert second.prefetched() == ids("a")
        second.use("a", "b")
    assert connect(shared).list() == before


def test_a_hung_remote_is_asked_once_and_the_job_alone_warns(running, tmp_path, caplog):
    kc.Cache(tmp_path / "node").insert(entry("a"))
    with Proxy(running("redis").port) as proxy:
        url = proxy.url(running("redis").fresh_url())
        proxy.hang()
        with Run(tmp_path / "node", url, remote_timeout=0.05) as run:
            run.use("a")
            run.prefetched()
        wait_until(lambda: proxy.connections)
        # Prefetch asks for the job's list, and the job for the revocations.
        assert proxy.connections <= 2
    assert len(caplog.records) == 1


def test_a_hung_remote_costs_all_steps_of_a_run_one_timeout_and_one_warning(running, folder, cli, monkeypatch, caplog):
    job = "import kernelcache as kc; kc.Cache(remote='').get_or_compile(kc.Key({}), bytes)"
    with Proxy(running("redis").port) as proxy:
        monkeypatch.setenv("KERNELCACHE_REMOTE", proxy.url(running("redis").fresh_url()))
        monkeypatch.setenv("KERNELCACHE_REMOTE_TIMEOUT", "0.05")
        monkeypatch.setattr(prefetch, "gpu_targets", list)
        proxy.hang()
        assert "1 miss" in cli("run", "--", sys.executable, "-c", job)
        wait_until(lambda: proxy.connections)
        # For the job's list and for the revocations, side by side.
        assert proxy.connections <= 2
    assert len(caplog.records) == 1


RANK = """
    from kernelcache.storage.local import lock_file
    # Says when it has joined a fetch, which the test holds up until then.
    said = []
    # So that the first thing held up is the entry.
    from kernelcache.storage.remote.tier import RemoteTier
    RemoteTier.revocations = lambda _: []
    lock_file.raise_if_interrupted = lambda: said or said.append(print("joined", flush=True))
    cache = kc.Cache()
    found = [cache.get(key(name)) for name in sys.argv[1:]]
    print(json.dumps([each and len(each.binary) for each in found]))
"""


@pytest.fixture
def held_up(running, folder, monkeypatch):
    """A proxy to Redis that passes nothing on until it recovers, and a large entry behind it."""
    direct = running("redis").fresh_url()
    connect(direct).put(key("a").id, packed(kc.Entry(key("a"), noise(100_000))))
    with Proxy(running("redis").port) as proxy:
        monkeypatch.setenv("KERNELCACHE_REMOTE", proxy.url(direct))
        proxy.hang()
        yield proxy


def joined_ranks(proxy, count, *names):
    """Starts ranks once a fetch is under way, and waits until each has joined it."""
    wait_until(lambda: proxy.sent)
    ranks = [start(RANK, *names) for _ in range(count)]
    for rank in ranks:
        assert rank.stdout.readline() == "joined\n"
    return ranks


@pytest.mark.parametrize(("name", "found"), [("a", 100_000), ("absent", None)])
def test_ranks_on_one_node_share_one_request(held_up, name, found):
    first = start(RANK, name)
    ranks = joined_ranks(held_up, 2, name)
    held_up.recover()
    assert [finish(rank) for rank in (first, *ranks)] == [([found], "")] * 3
    assert held_up.connections == 1


def test_a_lookup_joins_a_prefetch_under_way(held_up, folder, monkeypatch):
    # The list is at hand, so that the first thing held up is the entry.
    monkeypatch.setattr(job_lists, "read_list", lambda *_: JobList("sm_90", [Use(key("a").id, 1, time.time())]))
    with Run(folder, os.environ["KERNELCACHE_REMOTE"]):
        (rank,) = joined_ranks(held_up, 1, "a")
        held_up.recover()
        assert finish(rank) == ([100_000], "")
        assert held_up.connections == 1


def test_a_rank_fetches_for_itself_when_the_one_it_joined_is_killed(held_up):
    first = start(RANK, "a")
    (rank,) = joined_ranks(held_up, 1, "a")
    first.kill()
    first.communicate()
    held_up.recover()
    assert finish(rank) == ([100_000], "")


def test_a_rank_does_not_wait_for_a_stopped_one(held_up, monkeypatch):
    monkeypatch.setattr("kernelcache.storage.local.lock_file.SILENCE_SECONDS", 0.05)
    first = start(RANK, "a")
    try:
        wait_until(lambda: held_up.sent)
        first.send_signal(signal.SIGSTOP)
        held_up.recover()
        assert kc.Cache().get(key("a"))
    finally:
        first.kill()
        first.communicate()


def test_a_rank_that_sat_through_anothers_timeout_leaves_the_remote_alone(held_up, folder, caplog, monkeypatch):
    has_joined = threading.Event()
    monkeypatch.setattr("kernelcache.storage.local.lock_file.raise_if_interrupted", has_joined.set)
    url = os.environ["KERNELCACHE_REMOTE"]
    cache = kc.Cache(remote_timeout=0.01)
    with FetchLock(choose_folder(str(folder)), str(parse_address(url)), key("a").id) as lock:
        assert lock.take_if_free()
        rank = threading.Thread(target=lambda: [cache.get(key(name)) for name in "ab"])
        rank.start()
        wait_until(has_joined.is_set)
        time.sleep(0.01)
        lock.outcome = UNANSWERED
    rank.join()
    assert held_up.connections == 0
    assert caplog.text.count("did not answer another process") == 1


@pytest.mark.slow
def test_run_prefetches_for_a_real_job_on_threads_that_take_no_signal(shared, tmp_path):
    job = """if True:
        import contextlib, glob, os, signal, sys, time, kernelcache as kc
        while len(glob.glob(os.environ["KERNELCACHE_DIR"] + "/kc-v2/prefetched/*")) < int(sys.argv[1]):
            time.sleep(0.01)
        for role in ("kernel", "memo", "tuning"):
            with kc.Cache().claim(kc.Key({"role": role}), role=role) as claim:
                print(claim.entry is not None)
                claim.entry or claim.publish(b"built")
        masks = []
        for thread in set(os.listdir(f"/proc/{os.getppid()}/task")) - {str(os.getppid())}:
            with contextlib.suppress(OSError), open(f"/proc/{os.getppid()}/task/{thread}/status") as status:
                masks.append(int(status.read().split("SigBlk:")[1].split()[0], 16))
        assert {mask >> (signal.SIGINT - 1) & 1 for mask in masks} == {1}, masks
    """

    def node(name, expected):
        environment = os.environ | {"KERNELCACHE_DIR": str(tmp_path / name), "KERNELCACHE_REMOTE": shared}
        # Its threads are not the ones in question.
        environment["OPENBLAS_NUM_THREADS"] = "1"
        command = [sys.executable, "-m", "kernelcache", "run", "--job", "train", "--", sys.executable, "-c", job]
        return subprocess.check_output([*command, str(expected)], env=environment, text=True, timeout=TIMEOUT).split()

    assert node("first", 0) == ["False"] * 3
    assert node("second", 3) == ["True"] * 3


def test_run_logs_what_it_prefetches_if_asked(shared, folder):
    connect(shared).put(key("a").id, packed(entry("a")))
    job_lists.add_uses(client(shared), "train", "sm_90", [Use(key("a").id, 1000, time.time())], since=0)
    job = f"until ls {folder}/kc-v2/prefetched/*; do sleep 0.01; done"
    command = [sys.executable, "-m", "kernelcache", "run", "--job", "train", "--", "sh", "-c", job]
    environment = os.environ | {"KERNELCACHE_REMOTE": shared, "KERNELCACHE_LOG": "info"}
    said = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=TIMEOUT).stderr
    assert "prefetching 1 entry (1.0 kB) for the job train, on sm_90" in said


def test_run_imports_none_of_it_without_a_remote(folder):
    code = """
        import json, re
        from kernelcache.cli.main import main
        try:
            main(["run", "--", "true"])
        except SystemExit:
            print(json.dumps(re.findall("fetch|job_lists|job_transfer", " ".join(sys.modules))))
    """
    assert run(code, prelude="import os, sys\n")[0] == []


def test_an_init_container_pulls_a_jobs_entries_for_the_gpus_that_it_is_told_of(url, tmp_path, cli, gpus):
    built = kc.Cache(tmp_path / "ci")
    for target in ("sm_80", "sm_90a", "x86-64"):
        built.insert(entry("a", target=target))
    gpus()
    assert "on sm_80, sm_90" in cli("push", url, "--job", "train", "--dir", tmp_path / "ci")
    connect(url).put(key("unlisted").id, packed(entry("unlisted")))

    def pulled(*options):
        folder = tmp_path / os.urandom(4).hex()
        cli("pull", url, "--dir", folder, *options)
        return sorted(row["target"] for row in cli("ls", "--json", "--dir", folder))

    assert pulled("--job", "train") == ["sm_80", "sm_90a", "x86-64"]
    assert pulled("--job", " train\r", "--target", "9.0") == ["sm_90a", "x86-64"]
    gpus("8.0")
    assert pulled("--job", "train") == ["sm_80", "x86-64"]
    connect(url).remove(ids("a", target="sm_80"))
    assert pulled("--job", "train") == ["x86-64"]
    assert "has no list" in cli("pull", url, "--job", "new", "--dir", tmp_path / "new")
    assert "Pulled 3 entries" in cli("pull", url, "--dir", tmp_path / "all")


def test_a_job_needs_a_name_and_takes_no_filter_but_a_target(folder, shared, cli):
    assert "from 1 to" in cli("pull", shared, "--job", "", status=2)
    assert "from 1 to" in cli("push", shared, "--job", " ", status=2)
    assert "only --target" in cli("pull", shared, "--job", "train", "--name", "a", status=2)


def test_prune_keeps_what_a_job_runs_from_its_own_store(url, folder, cli, monkeypatch):
    pack = kc.Entry(key("pack"), b"headers", role="memo")
    with kc.Cache(remote=url) as cache:
        for each in (kc.Entry(key("daily"), binary("daily"), labels={NEEDS: pack.id}), pack, entry("forgotten")):
            cache.insert(each)
    # Some back ends tell time in whole seconds.
    time.sleep(1)
    between = time.time()
    time.sleep(0.05)
    with Run(folder, url) as run:
        run.use("daily")
    # However long the command takes, its cut falls between the uploads and the run.
    monkeypatch.setattr("kernelcache.entries.selection.time", types.SimpleNamespace(time=lambda: between + 30 * DAY))
    cli("prune", "--remote", url, "--older-than", "30d")
    assert {each for each in connect(url).entries() if not run_role_of(each)} == ids("daily", "pack")


@pytest.mark.parametrize("is_read_only", [False, True])
def test_prune_keeps_what_a_process_outside_a_run_has_fetched(is_read_only, shared, folder, cli):
    pack = kc.Entry(key("pack"), b"headers", role="memo")
    for each in (kc.Entry(key("daily"), b"", labels={NEEDS: pack.id}), pack, entry("forgotten")):
        connect(shared).put(each.id, packed(each))
    for path in Path(shared).rglob("*.kce"):
        os.utime(path, (time.time() - 40 * DAY,) * 2)
    env = {"KERNELCACHE_REMOTE": shared, "KERNELCACHE_REMOTE_READ_ONLY": int(is_read_only)}
    assert run("assert kc.Cache().get(key('daily'))", env=env) == (None, "")
    cli("prune", "--remote", shared, "--older-than", "30d")
    kept = {row["id"] for row in cli("ls", "--remote", shared, "--all", "--json")}
    assert kept == (set() if is_read_only else ids("daily", "pack"))


def test_reports_and_lists_are_no_entries_and_outlast_them(url, folder, tmp_path, cli, monkeypatch):
    monkeypatch.setenv("KERNELCACHE_REMOTE", url)
    with Run(folder, url) as job:
        job.use("a", "b")
    cli("run", "--", "true")
    assert len(connect(url).list()) == 4
    assert {row["id"] for row in cli("ls", "--remote", "--all", "--json")} == ids("a", "b")
    assert "Pulled 2 entries" in cli("pull", "--dir", tmp_path / "other")
    assert "Removed 1 entry" in cli("prune", "--remote", "--name", "a")
    assert listed(url)
    assert "Removed 1 entry" in cli("prune", "--remote", "--name", "*")
    assert {run_role_of(each.id) for each in connect(url).list()} == {REPORT, JOB_LIST, REMOVALS}


def test_the_service_learns_of_uses_from_a_node_that_may_only_read(tmp_path, folder):
    with servers.Service(tmp_path / "server", env={"KERNELCACHE_SERVE_READ_TOKEN": "reader"}) as service:
        with kc.Cache(remote=service.url) as cache:
            cache.insert(entry("daily"))
            cache.insert(entry("forgotten"))
        for path in service.store.rglob("*.kce"):
            os.utime(path, (time.time() - 40 * DAY,) * 2)
        with Run(folder, service.base, remote_token="reader", remote_read_only=True) as run:
            run.use("daily")
        rows = json.loads(service.request("GET", "/v2/entries")[1])
        assert {row["name"]: round((time.time() - row["last_used"]) / DAY) for row in rows} == {
            "daily": 0,
            "forgotten": 40,
        }
        assert service.request("GET", "/")[1].count(b"40 days ago") == 1


@pytest.mark.parametrize("kind", ["folder", "redis"])
def test_writers_that_all_read_the_same_list_lose_no_use(url, monkeypatch):
    all_have_read, write, writes = threading.Barrier(8), job_lists._write, []

    def colliding(*arguments):
        writes.append(threading.get_ident())
        if writes.count(threading.get_ident()) == 1:
            all_have_read.wait(TIMEOUT)
        write(*arguments)

    def add(name):
        # In the past, as the clock may be set back meanwhile.
        job_lists.add_uses(client(url), "train", "sm_90", [Use(key(name).id, 0, time.time() - 60)], since=time.time())

    monkeypatch.setattr(job_lists, "_write", colliding)
    # A busy test machine must not pass for a writer that stalls.
    monkeypatch.setattr(job_lists, "_PAUSE_SECONDS", 0.15)
    monkeypatch.setattr(job_lists, "RETRY_SECONDS", TIMEOUT)
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(add, range(8)))
    assert set(listed(url)["sm_90"]) == ids(*range(8))
    monkeypatch.setattr(job_lists, "_write", lambda *arguments: (writes.append("alone"), write(*arguments)))
    add("alone")
    assert writes.count("alone") == 1
