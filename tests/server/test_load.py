"""What keeps a fleet's nodes from failing at one service."""

import asyncio
import json
import resource
import subprocess
import sys
import threading
import time
from pathlib import Path

import pytest

import kernelcache as kc
from kernelcache.entries.run_entries import heartbeat_key
from kernelcache.server.crowd import MANY_REQUESTS, MANY_RUNS, Crowd
from kernelcache.server.lanes import Lane
from kernelcache.settings.address import parse_address
from kernelcache.storage.remote.backend import RemoteFault
from kernelcache.storage.remote.circuit_breaker import CircuitBreaker
from kernelcache.storage.remote.progress import Overdue, Progress
from tests.artifacts import packed
from tests.processes import TIMEOUT
from tests.servers import Service

BENCH = Path(__file__).parents[2] / "tools/bench/parts/load.py"


def test_a_few_nodes_make_the_requests_of_a_real_run_and_none_fails():
    command = [sys.executable, BENCH, "--nodes", "4", "--entries", "40", "--timeout", "30", "--json"]
    figures = json.loads(subprocess.run(command, stdout=subprocess.PIPE, timeout=TIMEOUT).stdout)
    assert figures["failures"] == {}
    real, simulated = (figures[f"requests of a {kind}, alone"] for kind in ("real run", "simulated node"))
    # A slow machine has time for more heartbeats.
    assert min(real.pop("PUT"), simulated.pop("PUT")) >= 3
    # The revocations, one long record, and the list three times. Then the batch, the uses and the hits.
    assert real == simulated == {"GET": 5, "POST": 3, "DELETE": 1}
    assert figures["requests for each node"]["POST"] == 3


def test_a_job_waits_longer_for_a_service_that_has_many_runs_but_only_once(tmp_path):
    with Service(tmp_path) as service:
        breaker = CircuitBreaker(parse_address(service.url), 0.02)
        for number in range(MANY_RUNS):
            assert not breaker.is_crowded()
            beat = kc.Entry(heartbeat_key("train", str(number)), b"", role="memo")
            service.request("PUT", f"/v2/entries/{beat.id}", packed(beat))
            breaker.remote().probe()
        service.hang()
        for seconds in ("0.2", "0.02"):
            with pytest.raises(RemoteFault, match=f"did not answer in {seconds} s"):
                breaker.in_time(lambda remote: remote.probe())


def test_a_call_that_learns_of_a_crowd_on_its_way_waits_longer():
    answer = threading.Event()
    with pytest.raises(Overdue, match=r"did not answer in 0\.1 s"):
        Progress(0.01).wait_for(answer.wait, lambda: 0.1)
    answer.set()


def test_many_requests_at_once_are_a_crowd_for_a_while(monkeypatch):
    crowd = Crowd()
    for _ in range(2 * MANY_REQUESTS):
        crowd.begin_request()
        crowd.end_request()
    assert not crowd.is_there()
    for _ in range(MANY_REQUESTS):
        crowd.begin_request()
    assert crowd.is_there()
    later = time.monotonic() + 3600
    monkeypatch.setattr(time, "monotonic", lambda: later)
    assert not crowd.is_there()


def test_requests_share_a_read_only_if_it_begins_after_they_came():
    has_begun, may_end, reads = threading.Event(), threading.Event(), []

    def read():
        reads.append(has_begun.set())
        may_end.wait(TIMEOUT)
        return len(reads)

    async def requests():
        lane = Lane(1)
        first = asyncio.create_task(lane.run_shared("list", read))
        await asyncio.to_thread(has_begun.wait, TIMEOUT)
        later = asyncio.gather(*(lane.run_shared("list", read) for _ in range(3)))
        await asyncio.sleep(0)
        may_end.set()
        return await first, await later

    assert asyncio.run(requests()) == (1, [2, 2, 2])


def test_the_service_takes_all_the_descriptors_that_it_may(tmp_path):
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard - 1, hard))
    try:
        with Service(tmp_path) as service:
            assert resource.prlimit(service.process.pid, resource.RLIMIT_NOFILE) == (hard, hard)
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, (soft, hard))
