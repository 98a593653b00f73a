"""A TCP proxy on loopback that stands for a network: distant, narrow, stalled or gone."""

import asyncio
import socket
import threading
import time
from contextlib import suppress

_READ_BYTES = 256 << 10
# What one direction of a connection holds in flight, like a TCP window.
_WINDOW_CHUNKS = 64


class Proxy:
    """Passes connections on to a port of 127.0.0.1. `delay` and `bandwidth` may be changed while it runs.

    `delay` is the seconds added to each round trip, and a new connection pays one more for its handshake.
    `bandwidth` is the bytes a second in each direction, which all connections share.
    `sent` and `received` count the clients' bytes. `requests` counts round trips: the times that a client spoke first
    or after an answer.
    """

    def __init__(self, port, *, delay=0.0, bandwidth=None):
        self.delay, self.bandwidth = delay, bandwidth
        self.target, self.port = port, 0
        self.reset_counts()
        self._free_at = {True: 0.0, False: 0.0}
        self._tasks = set()
        self._listener = None
        self._loop = asyncio.new_event_loop()
        self._flowing = asyncio.Event()
        self._thread = threading.Thread(target=self._loop.run_forever, daemon=True)
        self._thread.start()
        self.recover()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.kill()
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()

    def url(self, direct):
        """Turns a URL that names the server's port, as its host or as its endpoint, into one through the proxy."""
        return direct.replace(f"127.0.0.1:{self.target}", f"127.0.0.1:{self.port}")

    def reset_counts(self):
        self.connections = self.requests = self.sent = self.received = 0

    def hang(self):
        """Keeps connections open and takes new ones, but passes nothing on."""
        self._run(self._hang())

    def kill(self):
        """Cuts every connection, and refuses new ones."""
        self._run(self._kill())

    def recover(self):
        """Ends `hang` or `kill`, on the same port."""
        self._run(self._recover())

    def _run(self, coroutine):
        asyncio.run_coroutine_threadsafe(coroutine, self._loop).result()

    async def _hang(self):
        self._flowing.clear()

    async def _kill(self):
        if self._listener:
            self._listener.close()
            self._listener = None
        # A connection that has just been accepted takes a few turns of the loop to become a task of ours.
        for _ in range(5):
            await asyncio.sleep(0)
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)

    async def _recover(self):
        self._flowing.set()
        if not self._listener:
            self._listener = await asyncio.start_server(
                self._connect, "127.0.0.1", self.port, limit=_READ_BYTES, backlog=socket.SOMAXCONN
            )
            self.port = self._listener.sockets[0].getsockname()[1]

    async def _connect(self, from_client, to_client):
        self._tasks.add(task := asyncio.current_task())
        self.connections += 1
        writers, last_speaker = [to_client], [None]
        with suppress(OSError, ExceptionGroup, asyncio.CancelledError):
            await asyncio.sleep(self.delay)
            from_server, to_server = await asyncio.open_connection("127.0.0.1", self.target, limit=_READ_BYTES)
            writers.append(to_server)
            async with asyncio.TaskGroup() as group:
                for reader, writer, is_client in ((from_client, to_server, True), (from_server, to_client, False)):
                    in_flight = asyncio.Queue(_WINDOW_CHUNKS)
                    group.create_task(self._take(reader, in_flight, is_client, last_speaker))
                    group.create_task(self._deliver(in_flight, writer))
        for writer in writers:
            writer.close() if self._listener else writer.transport.abort()
        self._tasks.discard(task)

    async def _take(self, reader, in_flight, is_client, last_speaker):
        while chunk := await reader.read(self._chunk_bytes()):
            if is_client:
                self.sent += len(chunk)
                self.requests += last_speaker[0] is not True
            else:
                self.received += len(chunk)
            last_speaker[0] = is_client
            leaves = time.monotonic()
            if self.bandwidth:
                leaves = self._free_at[is_client] = max(leaves, self._free_at[is_client]) + len(chunk) / self.bandwidth
            await in_flight.put((leaves + self.delay / 2, chunk))
            # A narrow link queues only a little, so that one connection cannot book it far ahead of the others.
            if (ahead := leaves - time.monotonic() - 0.02) > 0:
                await asyncio.sleep(ahead)
        await in_flight.put((time.monotonic() + self.delay / 2, b""))

    def _chunk_bytes(self):
        return min(_READ_BYTES, max(int(self.bandwidth / 100), 1)) if self.bandwidth else _READ_BYTES

    async def _deliver(self, in_flight, writer):
        while True:
            arrives, chunk = await in_flight.get()
            if (early := arrives - time.monotonic()) > 0:
                await asyncio.sleep(early)
            await self._flowing.wait()
            if not chunk:
                return writer.write_eof()
            writer.write(chunk)
            await writer.drain()
