"""A node that makes the requests of one `kernelcache run` on a fresh node, cheaply enough that one core drives a fleet.

kernelcache's own code makes its reports and its list, picks what to fetch, and says when a request has waited too long.
Only the connections are asyncio's: with the real client's threads, nodes wait for their core and not for the service.
It has no store and no job. It checks all bytes that it gets, and counts a record that has arrived as a hit.
"""

import asyncio
import functools
import math
import os
import random
import socket
import time
import types
from collections import Counter

import httptools
import msgpack
import xxhash

from kernelcache.entries.entry import changed
from kernelcache.entries.record import decode, encode
from kernelcache.entries.revocations import LIST_ID as REVOCATIONS_ID
from kernelcache.entries.run_entries import list_key
from kernelcache.events.liveness import beat_seconds
from kernelcache.events.report import ENDED, RUNNING, ReportedEvent, RunReport, Totals
from kernelcache.storage.remote import job_lists
from kernelcache.storage.remote.backend import SOCKET_TIMEOUT_SECONDS
from kernelcache.storage.remote.backends.routes import BATCH, CROWDED, ENTRIES, USED
from kernelcache.storage.remote.circuit_breaker import silence_allowed
from kernelcache.storage.remote.progress import Overdue, Progress
from kernelcache.support.blob import Blob
from kernelcache.workflows.run import heartbeat, prefetch
from kernelcache.workflows.sharing import shared_runs
from kernelcache.workflows.sharing.report_entries import entry_for

JOB = "load"


class Fleet:
    """What the nodes have in common, and what became of their requests."""

    def __init__(self, port, token, timeout, machine, records, *, has_batches):
        self.port, self.token, self.timeout, self.has_batches = port, token, timeout, has_batches
        self.records = {each.entry.id: each.data.read() for each in records}
        self.list_id = list_key(JOB, machine).id
        self.requests, self.failures = Counter(), Counter()
        # For each kind of request.
        self.longest_silences = Counter()
        # Requests that met a silence of the timeout, and waited on since the service had said that it is crowded.
        self.waited_longer = 0
        now = time.time()
        self.uses = [job_lists.Use(each, len(data), now) for each, data in self.records.items()]
        keeper = types.SimpleNamespace(upload=lambda record, *_, **__: setattr(self, "new_list", record.entry))
        job_lists._write(keeper, JOB, machine, self.uses, job_lists.JobList(machine, ()))
        self.list_in = functools.lru_cache(8)(lambda data: job_lists._list_in(decode(Blob(data), self.list_id).entry))
        self.digest_of = functools.cache(lambda entry_id: xxhash.xxh3_64_digest(self.records[entry_id]))
        self.digest_of_batch = functools.cache(
            lambda ids: xxhash.xxh3_64_digest(b"".join(msgpack.packb(self.records[each]) for each in ids))
        )
        self.plan = functools.lru_cache(8)(self._plan)

    def _plan(self, data):
        """Returns the ids of the small entries to fetch, and those of the large ones."""
        uses = job_lists.worth_fetching([self.list_in(data)], prefetch.MAX_BYTES)
        return [tuple(use.id for use in uses if (use.bytes > prefetch.LARGE_BYTES) == large) for large in (False, True)]


class Connection(asyncio.Protocol):
    """Carries one request at a time."""

    def __init__(self, client):
        self._client, self.transport = client, None

    async def exchange(self, port, request, on_bytes, on_body):
        """Returns the answer's status."""
        loop = asyncio.get_running_loop()
        self._on_bytes, self.on_body, self._names = on_bytes, on_body, []
        self._parser, self._done = httptools.HttpResponseParser(self), loop.create_future()
        if self.transport is None:
            # The request leaves at once, as on a machine of its own, and not after the other nodes have connected.
            line = socket.socket(proto=socket.IPPROTO_TCP)
            line.connect(("127.0.0.1", port))
            request = request[line.send(request, socket.MSG_DONTWAIT) :]
            self.transport, _ = await loop.create_connection(lambda: self, sock=line)
        self.transport.write(request)
        await self._done
        return self._parser.get_status_code()

    def data_received(self, data):
        self._on_bytes(len(data))
        self._parser.feed_data(data)

    def on_header(self, name, _):
        self._names.append(name.decode())

    def on_headers_complete(self):
        self._client.note_answer(is_crowded=CROWDED in self._names)

    def on_message_complete(self):
        self._done.set_result(None)

    def connection_lost(self, _):
        if not self._done.done():
            self._done.set_exception(ConnectionError("the connection was lost"))


class Client:
    """A pool of connections. It notes where the real one would give up, and waits on, so that the load stays whole."""

    def __init__(self, fleet):
        self._fleet, self._idle = fleet, []
        self.crowded_since = math.inf
        # Of the body that has come in answer to each kind of request.
        self.received = Counter()

    async def ask(self, what, method, path, statuses, body=b"", *, digest=None, timeout=None):
        """Returns the answer's body, unless it is to have a digest."""
        fleet, parts, checksum = self._fleet, [], xxhash.xxh3_64()
        progress, longest, faults = Progress(timeout or fleet.timeout), 0.0, set()

        def on_bytes(count):
            nonlocal longest
            silence = progress.silence()
            longest = max(longest, silence)
            # The real client goes by what it knows once the plain timeout has run out.
            is_crowded = self.crowded_since < time.monotonic() - silence + fleet.timeout
            progress._timeout = timeout or silence_allowed(fleet.timeout, is_crowded=is_crowded)
            if silence >= progress._timeout:
                faults.add("the service was silent for too long")
            self.received[what] += count
            try:
                progress.expect(count)
                progress.note(count)
            except Overdue:
                faults.add("it was overdue")

        head = f"{method} {ENTRIES}{path} HTTP/1.1\r\nHost: 127.0.0.1\r\nAuthorization: Bearer {fleet.token}\r\n"
        request = f"{head}Accept-Encoding: identity\r\nContent-Length: {len(body)}\r\n\r\n".encode() + body
        fleet.requests[method] += 1
        try:
            connection = self._connection()
            status = await connection.exchange(
                fleet.port, request, on_bytes, checksum.update if digest else parts.append
            )
            self._idle.append(connection)
            if status not in statuses:
                faults.add(f"status {status}")
            elif digest and checksum.digest() != digest:
                faults.add("its bytes were wrong")
        except OSError as error:
            faults.add(str(error))
        fleet.waited_longer += not (timeout or faults) and longest >= fleet.timeout
        fleet.longest_silences[what] = max(fleet.longest_silences[what], longest)
        fleet.failures.update(f"{what}: {fault}" for fault in faults)
        return b"".join(parts)

    def note_answer(self, *, is_crowded):
        self.crowded_since = min(self.crowded_since, time.monotonic()) if is_crowded else math.inf

    def close(self):
        for connection in self._idle:
            connection.transport.close()

    def _connection(self):
        while self._idle:
            if not (connection := self._idle.pop()).transport.is_closing():
                return connection
        return Connection(self)


class Node:
    """Await `start_job`, and then `run_until` the event that ends the job."""

    def __init__(self, fleet):
        self._fleet, self._client, self._has_told = fleet, Client(fleet), False
        self.has_beaten, self._beating = asyncio.Event(), asyncio.Lock()
        hits = [
            ReportedEvent(each[:12], "user", "hit", "remote", 1.0, "", each, "sm_90", None) for each in fleet.records
        ]
        run_id, totals = os.urandom(8).hex(), Totals(hits=len(hits), saved_seconds=len(hits))
        report = RunReport(run_id, JOB, run_id, time.time(), 1.0, 0, totals, 0, {}, tuple(hits), state=ENDED)
        self._final = encode(entry_for(report))
        self._beat = entry_for(report._replace(state=RUNNING, status=None).cut_to(shared_runs._EVENTS_IN_A_HEARTBEAT))

    async def start_job(self):
        self._beats = asyncio.create_task(self._keep_beating())
        revocations = self._client.ask("the revocations", "GET", f"/{REVOCATIONS_ID}?use=0", (404,))
        await asyncio.gather(revocations, self._prefetch())

    async def run_until(self, end):
        try:
            await asyncio.wait_for(end.wait(), prefetch.FIRST_REPORT_SECONDS * random.uniform(0.5, 1))
        except TimeoutError:
            await self._tell_uses()
            await end.wait()
        await asyncio.gather(self._tell_uses(), self._finish())
        self._client.close()

    async def _prefetch(self):
        if not (data := await self._read_list("the job's list")):
            return
        small, large = self._fleet.plan(data)
        if len(small) + len(large) != len(self._fleet.records):
            self._fleet.failures["the job's list lacked entries"] += 1
        fetching = (
            self._fetch_batch(small) if self._fleet.has_batches else self._fetch(small, prefetch.PARALLEL_FETCHES)
        )
        await asyncio.gather(fetching, self._fetch(large, prefetch.PARALLEL_LARGE))

    async def _fetch_batch(self, ids):
        body, digest = "\n".join(ids).encode(), self._fleet.digest_of_batch(ids)
        await self._client.ask("entries", "POST", BATCH, (200,), body, digest=digest)

    async def _fetch(self, ids, at_once):
        async def fetch_from(queue):
            for each in queue:
                await self._client.ask("entries", "GET", f"/{each}?use=0", (200,), digest=self._fleet.digest_of(each))

        await asyncio.gather(*map(fetch_from, [iter(ids)] * at_once))

    async def _read_list(self, what):
        return await self._client.ask(what, "GET", f"/{self._fleet.list_id}?use=0", (200,))

    async def _tell_uses(self):
        if not self._has_told:
            self._has_told, body = True, "\n".join(self._fleet.records).encode()
            steps = [self._client.ask("uses", "POST", path, (204,), body) for path in (USED, f"{USED}?hits=1")]
            steps.append(self._update_list())
            if self._client.crowded_since < math.inf:
                for step in steps:
                    await step
            else:
                await asyncio.gather(*steps)

    async def _update_list(self):
        """Does as `job_lists.add_uses`."""
        fleet = self._fleet
        while True:
            if not (data := await self._read_list("the list's update")):
                return
            if (earlier := fleet.list_in(data)).uses[0].time >= fleet.uses[0].time:
                return
            record = encode(changed(fleet.new_list, created=max(time.time(), earlier.written + 0.001)))
            await self._upload("the list's update", record)
            await asyncio.sleep(job_lists._PAUSE_SECONDS * (1 + random.random()))

    async def _keep_beating(self):
        """Keeps the times of `Heartbeat`, for which more hits are news. Nothing waits for a heartbeat."""
        started, last_beat, told = time.monotonic(), -math.inf, None
        while True:
            await asyncio.sleep(heartbeat._LOOK_SECONDS)
            news, now = self._client.received["entries"], time.monotonic()
            if now - last_beat >= beat_seconds(last_beat - started) * (1 if news == told else heartbeat._NEWS_SHARE):
                last_beat, told = now, news
                async with self._beating:
                    record = encode(changed(self._beat, created=time.time()))
                    await self._upload("a heartbeat", record, timeout=max(self._fleet.timeout, SOCKET_TIMEOUT_SECONDS))
                self.has_beaten.set()

    async def _finish(self):
        await self._upload("the final report", self._final)
        async with self._beating:
            self._beats.cancel()
        await self._client.ask("the heartbeat's removal", "DELETE", f"/{self._beat.id}", (204,))

    async def _upload(self, what, record, **options):
        await self._client.ask(what, "PUT", f"/{record.entry.id}", (200, 201), record.data.read(), **options)
