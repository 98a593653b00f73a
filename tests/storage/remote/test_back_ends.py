"""What is particular to each back end, and how a remote is named."""

import errno
import os
import stat
import sys
import threading
from http.server import HTTPServer, SimpleHTTPRequestHandler

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import kernelcache as kc
from kernelcache.entries.run_entries import is_run_data
from kernelcache.settings.address import parse_address
from kernelcache.storage.remote.backend import RemoteFault
from tests import servers
from tests.artifacts import entry, key, packed
from tests.processes import require, run
from tests.servers import AWS, BUCKET, SECRET, connect


@pytest.mark.parametrize(
    "typed, shown, password",
    [
        ("\ufeff 'REDIS://:pw@host:6379/2' \r\n", "redis://host:6379/2", b"pw"),
        ("valkeys://me:p%40w@[::1]:1", "valkeys://[::1]:1", b"p@w"),
        ("redis://:a/b#c@d?e@host", "redis://host", b"a/b#c@d?e"),
        ("redis://:a?b=c@host", "redis://host", b"a?b=c"),
        ("rediss://host?password=a@b", "rediss://host", None),
        ("s3://bucket/some/prefix/", "s3://bucket/some/prefix", None),
        ("file:///mnt/my%20kernels/", "/mnt/my kernels", None),
        ("/mnt/a@b:c/", "/mnt/a@b:c", None),
    ],
)
def test_addresses_as_people_type_them(typed, shown, password):
    address = parse_address(typed)
    assert (str(address), address.password and address.password.value) == (shown, password)


@pytest.mark.parametrize(
    "typed",
    [
        "ftp://:pw@h",
        "me:pw@h:1",
        "h:6379",
        "redis:/:pw@h",
        "redis://:pw",
        "http://:pw@h:99999",
        "s3://",
        "file://pw",
        "redis://h/0&password=pw",
        3,
    ],
)
def test_a_bad_address_is_refused_without_being_quoted(typed):
    with pytest.raises(kc.ArgumentError, match=r"^remote: ") as caught:
        kc.Cache(remote=typed)
    assert "pw" not in str(caught.value)


@given(st.text("ab1:/?#@&=% []", max_size=8), st.sampled_from(["", "me"]))
def test_no_password_becomes_part_of_what_is_shown(password, user):
    try:
        shown = str(parse_address(f"redis://{user}:Z{password}Z@host:1/0"))
    except kc.ArgumentError as error:
        shown = str(error)
    assert "Z" not in shown


@pytest.mark.parametrize("number", [errno.ESTALE, errno.EBUSY, errno.ENOENT])
@pytest.mark.parametrize("call", ["open", "fstat", "lstat", "listdir", "stat", "mkdir", "rename", "unlink"])
def test_a_passing_error_of_a_network_file_system_is_a_miss(tmp_path, monkeypatch, call, number):
    remote, real, failures = connect(tmp_path / "nfs"), getattr(os, call), []
    remote.put(key("a").id, b"a")

    def failing(*args, **kwargs):
        if failures:
            raise OSError(failures.pop(), "as from NFS")
        return real(*args, **kwargs)

    monkeypatch.setattr(os, call, failing)
    for action, allowed in (
        (lambda: remote.get(key("a").id), (None, b"a")),
        (lambda: len(remote.list()), (0, 1)),
        (lambda: remote.put(key("b").id, b"b"), (True,)),
        (lambda: remote.remove([key("a").id]), (None,)),
    ):
        failures[:] = [number]
        assert action() in allowed
    monkeypatch.undo()
    assert remote.get(key("b").id) == b"b"
    assert not list(tmp_path.rglob(".draft*"))


@pytest.mark.parametrize("make", [os.mkfifo, os.mkdir, lambda path: os.symlink("/etc/passwd", path)])
def test_what_is_no_plain_file_is_replaced(tmp_path, node, uploaded, make):
    connect(tmp_path / "nfs").put(key("a").id, b"")
    (path,) = (tmp_path / "nfs").rglob("*.kce")
    path.unlink()
    make(path)
    node(tmp_path / "nfs").get_or_compile(key("a"), lambda: b"built")
    uploaded()
    assert node(tmp_path / "nfs").get(key("a")).binary == b"built"


def test_a_groups_folder_stays_the_groups_under_any_umask_and_holds_only_entries(folder, tmp_path):
    (tmp_path / "nfs").mkdir()
    (tmp_path / "nfs").chmod(0o2770)
    run("os.umask(0o077); kc.Cache().insert(entry('a'))", env={"KERNELCACHE_REMOTE": tmp_path / "nfs"})
    made = {
        str(path.relative_to(tmp_path / "nfs")): stat.S_IMODE(path.stat().st_mode)
        for path in (tmp_path / "nfs").rglob("*")
    }
    shard = f"kc-v2/shared/{key('a').id[:2]}"
    assert made == dict.fromkeys(("kc-v2", "kc-v2/shared", shard), 0o2770) | {f"{shard}/{key('a').id}.kce": 0o660}


def test_prune_sweeps_old_drafts_and_touches_nothing_else(folder, tmp_path, cli):
    connect(tmp_path / "nfs").put(key("a").id, b"")
    (shard,) = (tmp_path / "nfs/kc-v2/shared").iterdir()
    for name, time in ((".draft-" + "0" * 16, 1), (".draft-" + "1" * 16, None), ("notes.txt", 1)):
        (shard / name).touch()
        os.utime(shard / name, time and (time, time))
    cli("prune", "--remote", tmp_path / "nfs", "--newer-than", "1d")
    assert sorted(os.listdir(shard)) == [".draft-" + "1" * 16, "notes.txt"]


def test_a_home_folder_on_nfs_is_shared_by_the_nodes_and_stays_private(on_node, tmp_path, uploaded, cli, caplog):
    on_node("one")
    cache = kc.Cache()
    for name in "abc":
        cache.insert(entry(name))
    uploaded()
    assert stat.S_IMODE((tmp_path / "home/kernelcache").stat().st_mode) == 0o700
    on_node("two")
    assert kc.Cache(remote=tmp_path / "team").get(key("a"))
    assert len(cli("ls", "--remote", "--json")) == 3
    cli("rm", key("a").id)
    assert kc.Cache().get(key("a")) is None
    assert "2 entries" in cli("clear", input="y\n")
    assert kc.Cache().get(key("b")) is None
    cache.insert(entry("d"))
    cache.clear()
    assert cache.get(key("d")) is None
    assert not caplog.records


def test_a_home_folder_on_nfs_keeps_the_size_limit(on_node, tmp_path, uploaded):
    on_node("one")
    neighbours = [name for name in range(9999) if key(name).id.startswith("00")][:10]
    for name in neighbours:
        kc.Cache(max_size=256 * 35_000).insert(entry(name, 10_000))
        uploaded()
    kept = {each.id for each in connect(tmp_path / "home/kernelcache").list() if not is_run_data(each.id)}
    assert len(kept) == 3
    assert key(neighbours[-1]).id in kept


def test_import_and_rm_reach_all_nodes_of_a_home_folder_on_nfs(on_node, tmp_path, cli):
    kc.Cache(tmp_path / "ci").insert(entry("a"))
    cli("export", tmp_path / "a.kcb", "--dir", tmp_path / "ci")
    on_node("one")
    cli("import", tmp_path / "a.kcb")
    on_node("two")
    assert key("a") in kc.Cache()
    assert "--remote" in cli("ls")
    assert "local disk" in cli("serve", status=2)
    cli("rm", key("a").id[:8])
    assert key("a") not in kc.Cache()


def test_a_mistyped_folder_or_path_is_no_empty_remote(running, folder, tmp_path, cli, node, caplog):
    assert "there is no folder" in cli("pull", tmp_path / "typo", status=1)
    assert "there is no folder" in cli("prune", "--remote", tmp_path / "typo", "--max-size", "1", status=1)
    assert node(running("service").url + "/typo").get(key("a")) is None
    assert "no such path" in caplog.text


def test_the_token_goes_to_its_own_host_only(running, folder, cli, monkeypatch):
    monkeypatch.setenv("KERNELCACHE_REMOTE_TOKEN", SECRET)
    cli("ls", "--remote", running("service").base)
    monkeypatch.setenv("KERNELCACHE_REMOTE", "redis://127.0.0.1:1")
    assert "token is missing" in cli("ls", "--remote", running("service").base, status=1)


@pytest.mark.slow
def test_an_s3_url_with_keys_and_an_endpoint_takes_neither_from_the_environment(running, monkeypatch):
    url = running("s3").fresh_url()
    for name, value in (AWS | {"AWS_SESSION_TOKEN": "another's", "AWS_ENDPOINT_URL_S3": "http://127.0.0.1:1"}).items():
        monkeypatch.setenv(name, value)
    assert connect(url).put(key("a").id, b"a")
    with pytest.raises(RemoteFault, match="endpoint must be"):
        connect("s3://k:s@bucket?endpoint=http://127.0.0.1:99999")


def test_a_machine_with_no_compiler_runs_from_the_remote(tmp_path):
    code = "print(json.dumps([float(kc.jit(lambda x: x * x)(np.array([3.0]))[0]), kc.stats().remote_hits]))"
    env = {"KERNELCACHE_REMOTE": tmp_path / "nfs"}
    assert run(code, env=env | {"KERNELCACHE_DIR": tmp_path / "a"}) == ([9, 0], "")
    assert run(code, env=env | {"KERNELCACHE_DIR": tmp_path / "b", "PATH": "", "CC": None}) == ([9, 1], "")


def test_an_entry_that_does_not_load_is_replaced_in_the_remote(tmp_path, node, uploaded, counted):
    def square(cache):
        return kc.jit(lambda x: x * x, cache=cache)

    (sound,) = square(node("")).compile(np.ones(2)).entries
    connect(tmp_path / "nfs").put(sound.id, packed(kc.Entry(sound.key, b"not a library")))
    for compiles in (2, 2):
        assert square(node(tmp_path / "nfs"))(np.full(2, 3.0)).tolist() == [9, 9]
        assert counted("compiles") == compiles
        uploaded()


def test_prewarm_fills_the_remote_even_with_what_was_cached(folder, tmp_path, cli, monkeypatch):
    example = [sys.executable, "-c", "import kernelcache as kc, numpy as np; kc.jit(np.negative)(np.ones(2))"]
    cli("prewarm", "--target", "sm_80,sm_90", "-o", tmp_path / "a.kcb", "--", *example)
    monkeypatch.setenv("KERNELCACHE_REMOTE", str(tmp_path / "nfs"))
    assert "0 compiled" in cli("prewarm", "--target", "sm_80", "--from", tmp_path / "a.kcb")
    (row,) = cli("ls", "--remote", "--json")
    connect(tmp_path / "nfs").put(row["id"], b"damaged", replace=True)
    cli("prewarm", "--target", "sm_80", "--from", tmp_path / "a.kcb")
    assert [row["target"] for row in cli("ls", "--remote", "--json")] == ["sm_80"]
    monkeypatch.setenv("KERNELCACHE_REMOTE", "http://127.0.0.1:1")
    assert "Not all were shared" in cli("prewarm", "--target", "sm_80", "--from", tmp_path / "a.kcb", status=1)


def test_redis_over_tls_checks_the_certificate(tmp_path, certificate, node, uploaded):
    require(not servers.missing("redis"), servers.missing("redis"))
    with servers.Redis(tmp_path / "server", tls=certificate) as server:
        with pytest.raises(RemoteFault, match="CERTIFICATE_VERIFY_FAILED"):
            connect(server.url).list()
        url = f"valkeys://127.0.0.1:{server.port}/3?ssl_ca_certs={certificate[0]}"
        node(url, remote_token=SECRET).insert(entry("a"))
        uploaded()
        assert node(url, remote_token=SECRET).get(key("a"))


def test_a_full_redis_still_serves(tmp_path, node, uploaded, caplog):
    require(not servers.missing("redis"), servers.missing("redis"))
    with servers.Redis(tmp_path / "server") as server:
        remote = connect(server.url)
        remote.put(key("a").id, packed(entry("a")))
        remote._client.each([("CONFIG", "SET", "maxmemory", 1)])
        cache = node(server.url)
        cache.insert(entry("b"))
        uploaded()
        assert cache.get(key("a"))
        assert "maxmemory" in caplog.text


@pytest.mark.slow
def test_s3_takes_the_standard_variables_and_profiles(running, tmp_path, monkeypatch):
    server, url = running("s3"), f"s3://{BUCKET}/{tmp_path.name}"
    monkeypatch.setenv("AWS_ENDPOINT_URL", server.endpoint)
    with pytest.raises(RemoteFault, match="no AWS credentials"):
        connect(url).probe()
    with monkeypatch.context() as variables:
        for name, value in AWS.items():
            variables.setenv(name, f"{value}\r" if "KEY" in name else value)
        assert connect(url).put(key("a").id, b"a")
        with pytest.raises(RemoteFault, match="NoSuchBucket"):
            connect("s3://no-such-bucket").get(key("a").id)
    monkeypatch.delenv("AWS_ENDPOINT_URL")
    (tmp_path / "aws-config").write_text(f"[profile ci]\nregion = us-east-1\nendpoint_url = {server.endpoint}\n")
    keys = f"\ufeff[ci]\r\naws_access_key_id = DUMMYKEYID\r\nAWS_SECRET_ACCESS_KEY={SECRET}\r\n"
    (tmp_path / "aws-credentials").write_bytes(keys.encode())
    monkeypatch.setenv("AWS_PROFILE", "ci")
    assert connect(url).get(key("a").id) == b"a"
    monkeypatch.setenv("AWS_PROFILE", "typo")
    with pytest.raises(RemoteFault, match="'typo' of AWS_PROFILE"):
        connect(url)


def test_the_404_of_another_web_server_is_no_miss(node, caplog):
    with HTTPServer(("127.0.0.1", 0), SimpleHTTPRequestHandler) as server:
        threading.Thread(target=server.handle_request).start()
        assert node(f"http://127.0.0.1:{server.server_port}").get(key("a")) is None
    assert "is not from `kernelcache serve`" in caplog.text
