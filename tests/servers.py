"""Real servers on loopback: Redis alone and as a cluster, SeaweedFS for S3, Azurite for Azure, and the service."""

import base64
import hmac
import http.client
import os
import re
import shutil
import signal
import socket
import subprocess
import sys
import time
from contextlib import ExitStack, closing, suppress
from email.utils import formatdate
from pathlib import Path

from kernelcache.settings.address import parse_address
from kernelcache.storage.remote.backend import RemoteFault, open_remote
from kernelcache.support.blob import Blob

KINDS = ("folder", "redis", "s3", "service")
# Each shares nearly all of its code with one above, so only the contract's tests run on it.
CONTRACT_KINDS = (*KINDS, "cluster", "azure")
PROGRAMS = {"redis": "redis-server", "cluster": "redis-server", "s3": "weed", "azure": "azurite-blob"}
SECRET = "s3cr3t-Value"
BUCKET = "kernels"
# Explicit, so that no client ever asks a metadata address.
AWS = {
    "AWS_ACCESS_KEY_ID": "DUMMYKEYID",
    "AWS_SECRET_ACCESS_KEY": SECRET,
    "AWS_REGION": "us-east-1",
    "AWS_EC2_METADATA_DISABLED": "true",
}
_START_SECONDS = 90


def missing(kind):
    """Why this kind cannot be started here, if it cannot."""
    program = PROGRAMS.get(kind)
    return f"{program} is not installed; see CONTRIBUTING.md" if program and not shutil.which(program) else ""


def free_ports(count):
    with ExitStack() as stack:
        return [stack.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for _ in range(count)]


class connect:
    """A remote's real client, whose records are plain bytes here."""

    def __init__(self, url):
        self._remote = open_remote(parse_address(url), 10)

    def __getattr__(self, name):
        return getattr(self._remote, name)

    def get(self, entry_id):
        data = self._remote.get(entry_id)
        return None if data is None else data.read()

    def put(self, entry_id, data, **options):
        return self._remote.put(entry_id, Blob(data), **options)


class Server:
    def __init__(self, command, folder, env=None):
        self.folder = Path(folder)
        self.folder.mkdir(parents=True, exist_ok=True)
        self._command = list(map(str, command))
        ours = {name: value for name, value in os.environ.items() if not name.startswith(("KERNELCACHE_", "AWS_"))}
        self._env = ours | (env or {})
        self._spawn()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.kill()

    def fresh_url(self):
        """Of a remote with no entries."""
        remote = connect(self.url)
        remote.remove([each.id for each in remote.list()])
        return self.url

    def log(self):
        return (self.folder / "log").read_text(errors="replace")

    def kill(self):
        self.process.kill()
        self.process.wait()

    def hang(self):
        self.process.send_signal(signal.SIGSTOP)

    def recover(self):
        if self.process.poll() is None:
            self.process.send_signal(signal.SIGCONT)
        else:
            self._spawn()
            self._wait(self._ready)

    def _spawn(self):
        with open(self.folder / "log", "wb") as log:
            self.process = subprocess.Popen(self._command, env=self._env, cwd=self.folder, stdout=log, stderr=log)

    def _ready(self):
        return socket.create_connection(("127.0.0.1", self.port)).close() is None

    def _wait(self, ready):
        deadline = time.monotonic() + _START_SECONDS
        while self.process.poll() is None and time.monotonic() < deadline:
            with suppress(OSError, RemoteFault):
                if found := ready():
                    return found
            time.sleep(0.02)
        self.kill()
        raise RuntimeError(f"{self._command[0]} did not start:\n{self.log()[-3000:]}")


class Redis(Server):
    def __init__(self, folder, *options, tls=None):
        (self.port,) = free_ports(1)
        self.url = f"redis{'s' * bool(tls)}://:{SECRET}@127.0.0.1:{self.port}"
        ports = ["--port", self.port]
        if tls:
            ports = ["--port", 0, "--tls-port", self.port, "--tls-auth-clients", "no"]
            ports += ["--tls-cert-file", tls[0], "--tls-key-file", tls[1]]
        command = ["redis-server", "--bind", "127.0.0.1", *ports, "--requirepass", SECRET, "--save", "", *options]
        super().__init__(command, folder)
        self._wait(self._ready)


class RedisCluster:
    """Three nodes, each with a third of the slots. Its URL names the first."""

    def __init__(self, folder):
        import redis

        with ExitStack() as stack:
            self.nodes, bus_ports = [], []
            for name in "abc":
                bus_ports += free_ports(1)
                options = ("--cluster-enabled", "yes", "--cluster-port", bus_ports[-1])
                self.nodes.append(stack.enter_context(Redis(Path(folder) / name, *options)))
            self.port, self.url = self.nodes[0].port, self.nodes[0].url
            self.clients = [stack.enter_context(redis.Redis.from_url(node.url, protocol=2)) for node in self.nodes]
            for number, client in enumerate(self.clients):
                slots = (16384 * number // 3, 16384 * (number + 1) // 3 - 1)
                client.execute_command("CLUSTER", "ADDSLOTSRANGE", *slots)
                client.execute_command("CLUSTER", "MEET", "127.0.0.1", self.port, bus_ports[0])
            for node, client in zip(self.nodes, self.clients):
                node._wait(lambda client=client: b"cluster_state:ok" in client.execute_command("CLUSTER", "INFO"))
            self._stack = stack.pop_all()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._stack.close()

    fresh_url = Server.fresh_url


class Azurite(Server):
    ACCOUNT = "dummyaccount"
    KEY = base64.b64encode(SECRET.encode()).decode()

    def __init__(self, folder):
        (self.port,) = free_ports(1)
        command = ["azurite-blob", "--blobHost", "127.0.0.1", "--blobPort", self.port, "--disableTelemetry"]
        command += ["--inMemoryPersistence", "--silent", "--skipApiVersionCheck"]
        super().__init__(command, folder, {"AZURITE_ACCOUNTS": f"{self.ACCOUNT}:{self.KEY}"})
        self.endpoint = f"http://127.0.0.1:{self.port}/{self.ACCOUNT}"
        self._wait(self._ready)

    def fresh_url(self):
        return f"az://{self.ACCOUNT}:{self.KEY}@{BUCKET}/team/{os.urandom(4).hex()}?endpoint={self.endpoint}"

    def _ready(self):
        """Makes the container, which obstore has no call for."""
        headers = {"x-ms-date": formatdate(usegmt=True), "x-ms-version": "2023-11-03"}
        path = f"/{self.ACCOUNT}/{BUCKET}"
        lines = ["PUT", *[""] * 11, *map(":".join, headers.items()), f"/{self.ACCOUNT}{path}", "restype:container"]
        signature = base64.b64encode(hmac.digest(SECRET.encode(), "\n".join(lines).encode(), "sha256")).decode()
        headers["Authorization"] = f"SharedKey {self.ACCOUNT}:{signature}"
        with closing(http.client.HTTPConnection("127.0.0.1", self.port, timeout=60)) as connection:
            connection.request("PUT", f"{path}?restype=container", headers=headers)
            return connection.getresponse().status in (201, 409)


class S3(Server):
    def __init__(self, folder):
        self._ports = ports = free_ports(8)
        self.port = ports[0]
        names = [f"-{part}.port{grpc}" for part in ("s3", "master", "volume", "filer") for grpc in ("", ".grpc")]
        command = ["weed", "server", "-dir=.", "-ip=127.0.0.1", "-ip.bind=127.0.0.1", "-master.telemetry=false"]
        command += ["-s3", "-s3.port.iceberg=0", "-master.volumeSizeLimitMB=256", "-volume.max=8"]
        super().__init__([*command, *(f"{name}={port}" for name, port in zip(names, ports))], folder, AWS)
        self.endpoint = f"http://127.0.0.1:{self.port}"
        self._wait(self._ready)

    def fresh_url(self):
        keys = f"{AWS['AWS_ACCESS_KEY_ID']}:{SECRET}"
        return f"s3://{keys}@{BUCKET}/team/{os.urandom(4).hex()}?endpoint={self.endpoint}&region=us-east-1"

    def kill(self):
        super().kill()
        for port in self._ports:
            for path in Path("/tmp").glob(f"seaweedfs-*-{port}.sock"):
                path.unlink(missing_ok=True)

    def _ready(self):
        """The first write makes the bucket, and one of the next few stalls for 10 to 20 s."""
        super()._ready()
        remote, started = connect(self.fresh_url()), time.monotonic()
        for digit in "01234":
            remote.put(digit * 64, bytes(30_000))
        return time.monotonic() - started < 1


class Service(Server):
    def __init__(self, folder, *options, token=SECRET, env=None):
        self.store = Path(folder) / "store"
        command = [sys.executable, "-m", "kernelcache", "serve", "--dir", self.store, *options]
        super().__init__([*command, "--port", 0], folder, {"KERNELCACHE_SERVE_TOKEN": token} | (env or {}))
        scheme, port = self._wait(lambda: re.search(r"at (https?)://127.0.0.1:(\d+)\n", self.log())).groups()
        self.port = int(port)
        self._command[-1] = port
        self.base = f"{scheme}://127.0.0.1:{port}"
        self.url = self.base.replace("//", f"//:{token}@") if token else self.base

    def fresh_url(self):
        # No request can take a revocation away.
        shutil.rmtree(self.store / "kc-v2" / "revoked", ignore_errors=True)
        return super().fresh_url()

    def request(self, method, path, body=None, token=SECRET, headers=()):
        """The status, the body and the headers."""
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=60)
        try:
            connection.request(
                method, path, body, ({"Authorization": f"Bearer {token}"} if token else {}) | dict(headers)
            )
            response = connection.getresponse()
            return response.status, response.read(), response.headers
        finally:
            connection.close()


class SharedFolder:
    def __init__(self, folder):
        self.folder = Path(folder)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        pass

    def fresh_url(self):
        return str(self.folder / os.urandom(4).hex())


def start_server(kind, folder):
    kinds = (SharedFolder, Redis, S3, Service, RedisCluster, Azurite)
    return dict(zip(CONTRACT_KINDS, kinds, strict=True))[kind](folder)
