"""A server that answers every request with the same bytes, which may never end."""

import itertools
import socketserver
import threading
import time
from contextlib import suppress

_TICK_SECONDS = 0.02


class Endless(socketserver.ThreadingTCPServer):
    """Sends `start`, and then `repeated` at so many bytes a second until the client hangs up.

    With no rate, `repeated` is a list of pieces, which it sends once and slowly.
    """

    daemon_threads = True

    def __init__(self, start, repeated, rate):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.start, self.repeated, self.rate = start, repeated, rate
        self.place = f"127.0.0.1:{self.server_address[1]}"
        self.is_over, self.hang_ups = False, 0
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def __exit__(self, *_):
        self.is_over = True
        self.shutdown()
        self.server_close()


class Answering(Endless):
    """Sends the next of `answers` for each request."""

    def __init__(self, answers):
        super().__init__(b"", answers, None)

    def finish_request(self, request, _):
        with suppress(OSError):
            while request.recv(65536) and not self.is_over:
                request.sendall(next(self.repeated))


class _Handler(socketserver.BaseRequestHandler):
    def handle(self):
        server = self.server
        pieces = server.repeated
        if server.rate:
            pieces = itertools.repeat(pieces * max(int(server.rate * _TICK_SECONDS / len(pieces)), 1))
        with suppress(OSError):
            self.request.recv(65536)
            self.request.sendall(server.start)
            for piece in itertools.takewhile(lambda _: not server.is_over, pieces):
                self.request.sendall(piece)
                time.sleep(_TICK_SECONDS)
        server.hang_ups += 1
