"""What a node has compiled reaches the remote in the end, and only the remote that it was meant for."""

import json
import os
import signal
import subprocess
import sys

import pytest

import kernelcache as kc
from kernelcache.entries.entry import NEEDS
from kernelcache.settings.folder import choose_folder
from kernelcache.settings.settings import read_settings
from kernelcache.storage.local import debts
from kernelcache.storage.remote import circuit_breaker, tier
from kernelcache.storage.remote.backend import Refusal, RemoteFault
from kernelcache.storage.remote.backends.folder import FolderRemote
from tests import servers
from tests.artifacts import SOURCE, binary, entry, key, packed, unpacked
from tests.processes import TIMEOUT, finish, run, start, wait_until
from tests.proxy import Proxy
from tests.remote_fixtures import stop_uploads
from tests.servers import connect

PRELUDE = "import json, os, signal, sys\nimport kernelcache as kc\n" + SOURCE
JOB = "for name in 'ab': kc.Cache().get_or_compile(key(name), lambda: binary(name))\n"
BOTH = {key("a").id, key("b").id}
UNDER_RUN = (sys.executable, "-m", "kernelcache", "run")


class Mount:
    """A folder remote that can break, as a mount does."""

    def __init__(self, path):
        self.path, self.url = path, str(path)
        path.touch()

    def recover(self):
        self.path.unlink()

    def ids(self):
        return set(connect(self.url).entries())


@pytest.fixture
def broken(folder, tmp_path, monkeypatch):
    monkeypatch.setenv("KERNELCACHE_REMOTE", str(tmp_path / "mount"))
    return Mount(tmp_path / "mount")


@pytest.fixture
def network(folder, running, monkeypatch):
    """A proxy to a real Redis, which is the remote. `ids` asks the server itself."""
    direct = running("redis").fresh_url()
    with Proxy(running("redis").port) as proxy:
        monkeypatch.setenv("KERNELCACHE_REMOTE", proxy.url(direct))
        proxy.ids = lambda: set(connect(direct).entries())
        yield proxy


@pytest.fixture
def process(monkeypatch):
    """Makes a cache that knows no more of its remote than a new process would."""

    def make(*arguments, **options):
        stop_uploads()
        monkeypatch.setattr(tier, "_connections", {})
        return kc.Cache(*arguments, **options)

    return make


def job(code=JOB, **options):
    return run(code, prelude=PRELUDE, **options)


def reported(tmp_path, code=JOB, status=0):
    """Runs a job under `run`, and returns the report and the summary."""
    wrapper = (*UNDER_RUN, "--report", tmp_path / "report.json", "--")
    running = start(code, prelude=PRELUDE, wrapper=wrapper)
    summary = running.communicate(timeout=TIMEOUT)[1]
    assert running.returncode == status, summary
    return json.loads((tmp_path / "report.json").read_text()), summary


def owed(folder):
    return sum(map(debts.count_in, folder.glob("kc-v2/owed/*")))


def test_the_summary_counts_what_an_outage_left_and_the_next_run_sends_it(network, tmp_path, cli):
    network.kill()
    report, summary = reported(tmp_path)
    assert (report["misses"], report["owed"]) == (2, 2)
    assert "2 uploads still owed" in summary
    assert summary.count("cannot be used") == 1
    assert "2 uploads still owed" in cli("report")
    network.recover()
    report, summary = reported(tmp_path, "pass")
    assert (report["owed"], "owed" in summary) == (0, False)
    assert network.ids() >= BOTH


def test_run_sends_what_its_job_could_not_once_the_remote_is_back(broken, tmp_path):
    report, _ = reported(tmp_path, JOB + "os.unlink(os.environ['KERNELCACHE_REMOTE'])")
    assert report["owed"] == 0
    assert broken.ids() >= BOTH


def test_the_summary_counts_what_is_owed_to_a_remote_that_the_job_names_itself(broken, tmp_path, monkeypatch):
    monkeypatch.delenv("KERNELCACHE_REMOTE")
    assert reported(tmp_path, f"kc.Cache(remote={broken.url!r}).insert(entry('a'))")[0]["owed"] == 1


@pytest.mark.parametrize("ending", ["signal.raise_signal(15)", "signal.raise_signal(9)", "os._exit(0)"])
def test_a_job_that_ends_just_after_a_compile_leaves_its_upload_to_one_that_only_hits(ending, network, folder):
    code = f"""
    claim = kc.Cache().claim(key("a"))
    print(flush=True); sys.stdin.readline()
    claim.publish(binary("a")); {ending}
    """
    first = start(code, prelude=PRELUDE)
    first.stdout.readline()
    network.hang()
    first.communicate("\n", timeout=TIMEOUT)
    assert (network.ids(), owed(folder)) == (set(), 1)
    network.kill(), network.recover()
    counts, warnings = job("cache = kc.Cache(); cache.get(key('a')); print(json.dumps(kc.stats()._asdict()))")
    assert (counts["disk_hits"], warnings) == (1, "")
    assert (network.ids(), owed(folder)) == ({key("a").id}, 0)


def test_an_upload_that_meets_one_passing_fault_is_sent_again_by_its_own_process(broken, process, monkeypatch):
    broken.recover()
    faults, put = [RemoteFault("it is busy")], FolderRemote.put

    def failing_once(*arguments, **options):
        if faults:
            raise faults.pop()
        return put(*arguments, **options)

    monkeypatch.setattr(FolderRemote, "put", failing_once)
    monkeypatch.setattr(circuit_breaker, "BACK_OFF_SECONDS", 0.05)
    process().insert(entry("a"))
    wait_until(lambda: key("a").id in broken.ids())


def test_run_sends_what_a_job_had_only_just_stored_when_it_was_killed(broken, tmp_path):
    broken.recover()
    code = """
    from kernelcache.storage.local.tier import LocalTier
    put = LocalTier.put
    LocalTier.put = lambda *args, **kwargs: (put(*args, **kwargs), signal.raise_signal(9))
    kc.Cache().get_or_compile(key("a"), bytes)
    """
    assert reported(tmp_path, code, -signal.SIGKILL)[0]["owed"] == 0
    assert key("a").id in broken.ids()


def test_ranks_that_start_together_share_out_what_is_owed(network, folder, process):
    network.kill()
    cache = process()
    for name in range(40):
        cache.insert(entry(name, 50_000))
    process()
    network.recover()
    code = "import redis; print(flush=True); sys.stdin.readline(); assert kc.Cache().get(key(0))"
    ranks = [start(code, prelude=PRELUDE) for _ in range(3)]
    for rank in ranks:
        rank.stdout.readline()
    for rank in ranks:
        rank.stdin.write("\n"), rank.stdin.flush()
    assert [finish(rank)[1] for rank in ranks] == [""] * 3
    assert (len(network.ids()), owed(folder)) == (40, 0)
    assert network.sent < 41 * 52_000


def test_a_kernel_arrives_with_its_headers_and_a_command_with_its_manifest(broken, tmp_path, process, cli):
    (tmp_path / "large.h").write_text("".join(f"#define NAME_{number} {number}\n" for number in range(2000)))
    source = '#include "large.h"\nextern "C" __global__ void k(int *x) { *x = NAME_7; }'
    kernel = kc.compile_cuda(source, target="sm_90", options=[f"-I{tmp_path}"], cache=process())
    (tmp_path / "a.c").write_text("int a;\n")
    command = [sys.executable, "-m", "kernelcache.integrations.launcher", "gcc", "-c", "a.c"]
    subprocess.run(command, cwd=tmp_path, check=True, capture_output=True)
    with process() as cache:
        broken.recover()
        cache.get(kernel.key)
    assert broken.ids() >= {kernel.id, *kernel.labels[NEEDS].split()}
    subprocess.run(command, cwd=tmp_path, check=True, env=os.environ | {"KERNELCACHE_DIR": str(tmp_path / "fresh")})
    assert cli("stats", "--json", "--dir", tmp_path / "fresh")["remote_hits"] == 1


def test_a_debt_goes_to_no_other_remote_and_with_no_other_signature(broken, folder, tmp_path, process):
    process().insert(entry("a"))
    process(remote=tmp_path / "other")
    broken.recover()
    others = [{"remote": tmp_path / "other"}, {"remote": ""}, {"remote_read_only": True}, {"signing_key": "secret"}]
    for options in others:
        with process(**options) as cache:
            assert cache.get(key("a"))
    assert (broken.ids(), connect(str(tmp_path / "other")).list(), owed(folder)) == (set(), [], 1)


def test_a_node_that_may_not_upload_owes_nothing(broken, folder, process, cli):
    process(remote_read_only=True).insert(entry("a"))
    process(trusted_keys=cli("keygen", "--json")["public_key"]).insert(entry("b"))
    assert owed(folder) == 0


@pytest.mark.parametrize(
    ("first", "second", "is_same"),
    [
        ("redis://:old@host/0", "redis://:new@host/0", True),
        ("redis://host?db=0", "redis://host?db=1", False),
        ("s3://a:b@bucket?region=us-east-1", "s3://c:d@bucket?region=eu-west-1", True),
        ("s3://bucket?endpoint=http://one", "s3://bucket?endpoint=http://two", False),
        ("s3://bucket AWS_ENDPOINT_URL=http://one", "s3://bucket AWS_ENDPOINT_URL=http://two", False),
        ("az://one:key@container", "az://two:key@container", False),
        ("az://container AZURE_STORAGE_CONNECTION_STRING=AccountName=a;AccountKey=1", "az://container", False),
    ],
)
def test_a_remote_is_known_by_its_place_and_not_by_its_credentials(first, second, is_same, folder, monkeypatch):
    def ledger(text):
        url, *variables = text.split()
        with monkeypatch.context() as patch:
            for variable in variables:
                patch.setenv(*variable.split("=", 1))
            return debts.ledgers_of(choose_folder(str(folder)), read_settings(remote=url))[0].path

    assert (ledger(first) == ledger(second)) == is_same


def test_what_has_left_the_store_or_was_put_in_its_place_is_not_sent(broken, folder, process, cli):
    cache = process(signing_key="secret")
    for name in ("removed", "replaced", "kept"):
        cache.insert(entry(name))
    cli("rm", key("removed").id, key("replaced").id)
    process(remote="").insert(kc.Entry(key("replaced"), b"from elsewhere"))
    broken.recover()
    with process(signing_key="secret") as cache:
        cache.get(key("kept"))
    assert (broken.ids(), owed(folder)) == ({key("kept").id}, 0)
    assert kc.Cache(folder / "fresh", signing_key="secret").get(key("kept"))


def test_the_debts_are_bounded_by_the_store(broken, folder, process, monkeypatch, cli):
    monkeypatch.setattr("kernelcache.storage.remote.sender._SWEEP_EVERY", 1)
    cache = process(max_size="100kB")
    for name in range(30):
        cache.insert(entry(name, 10_000))
    assert owed(folder) == len(cache) < 10
    cli("clear", "--yes")
    assert owed(folder) == 0


def test_a_late_tuning_result_replaces_only_an_earlier_one(broken, tmp_path, process):
    def tune(store, name, result):
        with process(tmp_path / store) as cache:
            cache.claim(key(name), role="tuning").publish(result)

    earlier = kc.Entry(key("a"), b"early", role="tuning")
    tune("node", "a", b"late"), tune("node", "b", b"early")
    broken.recover()
    connect(broken.url).put(earlier.id, packed(earlier))
    tune("other", "b", b"late")
    with process(tmp_path / "node") as cache:
        cache.get(key("a"))
    assert [unpacked(connect(broken.url).get(each), each).binary for each in BOTH] == [b"late"] * 2


def test_a_repair_that_was_cut_short_still_replaces_the_damaged_entry(network, process):
    remote = connect(os.environ["KERNELCACHE_REMOTE"])
    remote.put(key("a").id, b"rubbish")
    with process() as cache:
        cache.get_or_compile(key("a"), lambda: network.kill() or binary("a"))
    network.recover()
    with process() as cache:
        cache.get(key("a"))
    assert unpacked(remote.get(key("a").id), key("a").id).binary == binary("a")


def test_push_sends_an_owed_build_in_place_of_one_that_is_sound_and_did_not_load(network, folder, process, cli):
    remote = connect(os.environ["KERNELCACHE_REMOTE"])
    remote.put(key("a").id, packed(entry("a")))
    with process() as cache, cache.claim(key("a")) as claim:
        claim.reject("it does not load")
        network.kill()
        claim.publish(b"it loads")
    process()
    network.recover()
    cli("push")
    assert (unpacked(remote.get(key("a").id), key("a").id).binary, owed(folder)) == (b"it loads", 0)


def test_a_refused_upload_waits_for_the_right_token_and_one_that_is_too_large_is_given_up(
    folder, tmp_path, process, monkeypatch, caplog
):
    with servers.Service(tmp_path / "server", "--read-token", "reader", "--max-upload", "5kB") as service:

        def hit(token):
            with process(remote=service.base, remote_token=token) as cache:
                cache.get(key("small"))

        with process(remote=service.base, remote_token="reader") as cache:
            cache.insert(entry("small")), cache.insert(entry("large", 10_000))
        monkeypatch.setattr(debts, "_FIRST_REST_SECONDS", 0)
        for token in ["reader", "wrong", None] * debts.MAX_TRIES:
            hit(token)
        assert owed(folder) == 2
        hit(servers.SECRET)
        assert (set(connect(service.url).entries()), owed(folder)) == ({key("small").id}, 1)
        for _ in range(debts.MAX_TRIES):
            hit(servers.SECRET)
        assert owed(folder) == 0
        assert caplog.text.count("given up") == 1


@pytest.mark.parametrize("fault", [Refusal("No space left on device"), RemoteFault("503 Slow Down")])
def test_a_remote_that_takes_no_upload_for_long_is_offered_few_and_loses_none(
    fault, broken, folder, process, monkeypatch
):
    cache, offered = process(), []
    for name in range(60):
        cache.insert(entry(name, 1_100_000) if name % 2 else entry(name))
    process()
    broken.recover()

    def refuse(*_, **__):
        offered.append(True)
        raise fault

    monkeypatch.setattr(debts, "_FIRST_REST_SECONDS", 0)
    monkeypatch.setattr(debts, "MAX_TRIES", 1)
    with monkeypatch.context() as patch, process() as cache:
        patch.setattr(FolderRemote, "put", refuse)
        cache.get(key(0))
    assert 0 < len(offered) < owed(folder) == 60
    with process() as cache:
        cache.get(key(0))
    assert (len(broken.ids()), owed(folder)) == (60, 0)


def test_an_old_upload_that_breaks_its_connection_costs_a_job_no_hit(broken, process, monkeypatch):
    process().insert(entry("a"))
    cache = process()
    broken.recover()
    connect(broken.url).put(key("b").id, packed(entry("b")))

    def cut(*_, **__):
        raise RemoteFault("Connection reset by peer")

    monkeypatch.setattr(FolderRemote, "put", cut)
    cache.get(key("a"))
    cache.close()
    assert cache.get(key("b"))


def test_uploads_that_hang_hold_up_only_the_first_few_warm_jobs(network, folder, process, monkeypatch, tmp_path):
    monkeypatch.setenv("KERNELCACHE_REMOTE_TIMEOUT", "0.2")
    network.kill()
    process().insert(entry("a"))
    process()
    network.recover(), network.hang()
    # As if it still answered reads.
    code = "from kernelcache.storage.remote import tier; tier.RemoteTier.revocations = lambda _: []\n"
    code += "assert kc.Cache().get(key('a'))"
    assert ["silent" in job(code)[1] for _ in range(4)] == [True, True, True, False]
    assert reported(tmp_path, code)[0]["owed"] == 1
    network.kill(), network.recover()
    monkeypatch.setenv("KERNELCACHE_REMOTE_TIMEOUT", "30")
    assert reported(tmp_path, code)[0]["owed"] == 0


def test_with_nothing_owed_a_warm_start_under_run_loads_nothing_of_the_remote(broken):
    broken.recover()
    job()
    code = JOB + "print(json.dumps([name for name in sys.modules if name.startswith('kernelcache.storage.remote')]))"
    # The first process leaves no doubt that the run has the revocations.
    after_another = (*UNDER_RUN, "--", "sh", "-c", '"$@" > /dev/null && "$@"', "sh")
    assert run(code, prelude=PRELUDE, wrapper=after_another)[0] == []
