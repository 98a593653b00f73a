"""No remote holds a job, or a command, for longer than the size that it has declared justifies."""

import itertools
import os
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import msgpack
import pytest

import kernelcache as kc
from kernelcache.entries.envelope import enclose
from kernelcache.errors import DamagedRecord
from kernelcache.settings.address import parse_address
from kernelcache.storage.remote import backend, job_lists, progress
from kernelcache.storage.remote.backend import RemoteFault, open_remote
from kernelcache.storage.remote.progress import Progress
from kernelcache.support.blob import Blob
from tests.artifacts import entry, key, noise, packed
from tests.processes import run, wait_until
from tests.proxy import Proxy
from tests.servers import BUCKET, SECRET, connect
from tests.storage.remote.endless import Answering, Endless
from tests.storage.remote.mock_cloud import MockCloud

FAST, SLOW = 200_000, 50
HUGE = 8_000_000_000
URLS = {"http": "http://{}", "redis": "redis://{}", "s3": f"s3://DUMMYKEYID:{SECRET}@{BUCKET}?endpoint=http://{{}}"}
CHUNKED = "transfer-encoding: chunked"


def answer(*headers, status=200):
    usual = ("kernelcache-format: 2", 'etag: "1"', "last-modified: Tue, 15 Nov 1994 12:45:26 GMT")
    return "\r\n".join([f"HTTP/1.1 {status} X", *usual, *headers, "", ""]).encode()


def chunk(data):
    return b"%x\r\n%b\r\n" % (len(data), data)


def start_of_record(size):
    return enclose(Blob(msgpack.packb({"files": [["binary", size, size]]}))).read()


WHOLE, CLAIM = packed(entry("a")), start_of_record(HUGE)
HONEST_LENGTH = f"content-length: {len(CLAIM) + HUGE}"
# The kind of remote, what it sends first, what it then repeats, and how many bytes a second.
ANSWERS = {
    "no length": ("http", answer(), b"x", FAST),
    "chunks": ("http", answer(CHUNKED), chunk(b"x" * 1000), FAST),
    "chunks that drip": ("http", answer(CHUNKED), chunk(b"x"), SLOW),
    "more after a record": ("http", answer() + WHOLE, b"x", FAST),
    "zeros": ("http", answer(), b"\0", FAST),
    "zeros that drip": ("http", answer(), b"\0", SLOW),
    "a huge length": ("http", answer(f"content-length: {HUGE}"), b"x", FAST),
    "a huge record": ("http", answer(HONEST_LENGTH) + CLAIM, b"x", FAST),
    "a huge record with no length": ("http", answer() + CLAIM, b"x", FAST),
    "a header that drips": ("http", b"HTTP/1.1 200 OK\r\nname: ", b"x", SLOW),
    "trailers": ("http", answer(CHUNKED) + b"0\r\n", b"name: value\r\n", FAST),
    "continue": ("http", b"", b"HTTP/1.1 100 Continue\r\n\r\n", FAST),
    "an error": ("http", answer(status=500), b"x", FAST),
    "a huge error that drips": ("http", answer(f"content-length: {HUGE}", status=404), b"x", SLOW),
    "a huge object": ("s3", answer(f"content-length: {HUGE}"), b"x", FAST),
    "a huge record in a bucket": ("s3", answer(HONEST_LENGTH) + CLAIM, b"x", FAST),
    "a bucket's error": ("s3", answer(CHUNKED, status=403), chunk(b"x" * 1000), FAST),
    "a line": ("redis", b"+", b"x", FAST),
    "an array": ("redis", b"*999999999\r\n", b"$1000\r\n" + b"x" * 1000 + b"\r\n", FAST),
    "a huge value": ("redis", b"$500000000\r\n", b"x", FAST),
    "a value that Redis cannot hold": ("redis", b"$%d\r\n" % HUGE, b"x", FAST),
}


@pytest.fixture
def endless():
    """Starts the server of one of ANSWERS, and gives it a `url`."""
    with ExitStack() as servers:

        def start(kind, *what):
            server = servers.enter_context(Endless(*what))
            server.url = URLS[kind].format(server.place)
            return server

        yield start


def test_a_job_compiles_and_ends_whatever_its_remote_sends(endless, folder, tmp_path):
    code = """
    from concurrent.futures import ThreadPoolExecutor
    def compile_beside(url):
        cache = kc.Cache(f"{sys.argv[1]}/{sys.argv.index(url)}", remote=url)
        return cache.get_or_compile(key("a"), lambda: b"built").binary.decode()
    with ThreadPoolExecutor(len(sys.argv)) as pool:
        print(json.dumps(list(pool.map(compile_beside, sys.argv[2:]))))
    """
    urls = [endless(*each).url for each in ANSWERS.values()]
    built, _ = run(code, tmp_path, *urls, env={"KERNELCACHE_REMOTE_TIMEOUT": "200ms"})
    assert built == ["built"] * len(ANSWERS)


def test_a_request_that_nobody_watches_ends_itself_and_hangs_up(endless, monkeypatch):
    monkeypatch.setattr(progress, "GRACE_TIMEOUTS", 0.05)
    monkeypatch.setattr(backend, "SOCKET_TIMEOUT_SECONDS", 0)
    requests = {
        "get": lambda remote: remote.get(key("a").id),
        "list": lambda remote: remote.list(key("a").id[:32]),
        "put": lambda remote: remote.put(key("a").id, Blob(WHOLE)),
    }
    # At this timeout the huge value would arrive in time.
    cases = [(name, "get") for name in ANSWERS if name != "a huge value"]
    cases += [(name, "list") for name in ("no length", "chunks", "a huge length", "continue", "a line", "an array")]
    cases += [(name, "put") for name in ("an error", "continue", "a header that drips", "a line")]

    def attempt(case):
        server = endless(*ANSWERS[case[0]])
        with pytest.raises((RemoteFault, DamagedRecord)):
            requests[case[1]](open_remote(parse_address(server.url), 0.5 if case[0] == "a bucket's error" else 10))
        wait_until(lambda: server.hang_ups)

    with ThreadPoolExecutor(len(cases)) as pool:
        list(pool.map(attempt, cases))


@pytest.mark.parametrize(
    "name, cause",
    [("a huge record", "of 8.0 GB"), ("a line", "no declared size"), ("chunks", "not a kernelcache record")],
)
def test_the_warning_names_the_cause(endless, node, caplog, monkeypatch, name, cause):
    monkeypatch.setattr(progress, "GRACE_TIMEOUTS", 0.1)
    assert node(endless(*ANSWERS[name]).url, remote_timeout=3).get(key("a")) is None
    assert cause in caplog.text


def test_a_record_with_no_length_earns_time_by_its_own_header(endless, node, monkeypatch):
    monkeypatch.setattr(progress, "GRACE_TIMEOUTS", 0.1)
    stored = kc.Entry(key("a"), noise(200_000))
    data = packed(stored)
    pieces = [chunk(data[start : start + 4000]) for start in range(0, len(data), 4000)]
    server = endless("http", answer(CHUNKED), [*pieces, chunk(b"")], None)
    assert node(server.url, remote_timeout=5).get(stored.key).binary == stored.binary


def test_a_download_from_a_bucket_outlasts_its_first_request(monkeypatch):
    monkeypatch.setattr(backend, "SOCKET_TIMEOUT_SECONDS", 0)
    data = packed(kc.Entry(key("a"), noise(1_000_000)))
    with MockCloud() as cloud, Proxy(cloud.server_port) as proxy:
        connect(cloud.url).put(key("a").id, data)
        proxy.bandwidth = len(data) / 3
        assert open_remote(parse_address(proxy.url(cloud.url)), 2).get(key("a").id).read() == data
    assert "range" in cloud.requests[-1].headers


@pytest.mark.parametrize(
    "declared, arrived, seconds",
    [(0, 10**9, 5), (50_000, 50_000, 10), (50_000, 10**9, 10), (50_000, 10_000, 6), (HUGE, HUGE // 100, 11)],
)
def test_only_declared_bytes_earn_time_and_only_as_they_arrive(declared, arrived, seconds):
    watch = Progress(1.0)
    watch.expect(declared)
    watch.note(arrived)
    assert watch.seconds_justified() == pytest.approx(seconds)


def test_a_jobs_list_that_is_too_long_is_not_fetched(endless, caplog):
    server = endless("http", answer() + start_of_record(50_000_000), b"x", FAST)
    assert job_lists.read_list(open_remote(parse_address(server.url), 10), "train", "sm_90") is None
    assert "over the limit" in caplog.text


def bucket_pages(names):
    """Yields answers to a listing, each with one of the names or none, and each with more to come."""
    for name in names:
        row = f"<Key>kc-v2/shared/{name[:2]}/{name}.kce</Key><Size>1</Size><LastModified>1994-11-15T12:45:26Z"
        row = f"<Contents>{row}</LastModified></Contents>" if name else ""
        page = f"<ListBucketResult>{row}<NextContinuationToken>more</NextContinuationToken></ListBucketResult>"
        yield answer(f"content-length: {len(page)}") + page.encode()


def redis_pages(names):
    """Yields the answer to EXISTS, and then answers to SCAN as `bucket_pages` does."""
    yield b":0\r\n"
    for name in names:
        yield b"*2\r\n$1\r\n7\r\n" + (b"*1\r\n$32\r\n%b\r\n" % name[:32].encode() if name else b"*0\r\n")


@pytest.mark.parametrize("kind_of_remote, pages", [("s3", bucket_pages), ("redis", redis_pages)])
@pytest.mark.parametrize("rows", ["none", "the same", "ever new"])
def test_a_command_gives_up_a_listing_that_never_ends(cli, folder, monkeypatch, kind_of_remote, pages, rows):
    is_new = rows == "ever new"
    monkeypatch.setattr(progress, *(("MAX_LISTED", 100) if is_new else ("GRACE_TIMEOUTS", 0.01)))
    names = (key(number if is_new else "a").id * (rows != "none") for number in itertools.count())
    with Answering(pages(names)) as server:
        refusal = cli("ls", "--remote", URLS[kind_of_remote].format(server.place), status=1)
    assert ("limit of 100" if is_new else "had not ended") in refusal


def test_the_longest_list_of_a_job_is_still_read(tmp_path):
    remote = open_remote(parse_address(str(tmp_path / "nfs")), 10)
    uses = [job_lists.Use(os.urandom(32).hex(), HUGE, 1.5) for _ in range(job_lists.MAX_USES)]
    job_lists.add_uses(remote, "train", "sm_90", uses, since=0)
    assert job_lists.read_list(remote, "train", "sm_90").uses == uses


@pytest.mark.parametrize("start", [b"", WHOLE, None], ids=["zeros", "a record that has grown", "a link to /dev/zero"])
def test_a_huge_file_that_is_no_record_is_not_read_but_replaced(tmp_path, node, uploaded, start):
    connect(tmp_path / "nfs").put(key("a").id, start or b"")
    (path,) = (tmp_path / "nfs").rglob("*.kce")
    if start is None:
        path.unlink()
        path.symlink_to("/dev/zero")
    else:
        os.truncate(path, HUGE)
    with (watch := Progress()).watching(), pytest.raises(DamagedRecord):
        connect(tmp_path / "nfs").get(key("a").id)
    assert watch.bytes <= progress.PIECE_BYTES
    node(tmp_path / "nfs").get_or_compile(key("a"), lambda: b"built")
    uploaded()
    assert node(tmp_path / "nfs").get(key("a")).binary == b"built"
