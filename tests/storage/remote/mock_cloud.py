"""A bucket and the clouds' credential services in one small server, for answers that no emulator gives on demand."""

import json
import re
import ssl
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import NamedTuple
from urllib.parse import parse_qs, unquote, urlsplit

from tests.servers import BUCKET, SECRET

_DATE = "Tue, 15 Nov 1994 12:45:26 GMT"


class Request(NamedTuple):
    method: str
    path: str
    headers: object
    time: float

    @property
    def key_id(self):
        return re.search(r"Credential=(\w+)/", self.headers["authorization"])[1]


class MockCloud(ThreadingHTTPServer):
    """`errors` holds the (status, code) of the next answers about the bucket. It has no bulk delete.

    With a `domain`, it takes the bucket only in the host's name, as CoreWeave does. It is then the HTTP proxy
    too, so that no name is looked up.
    """

    daemon_threads = True

    def __init__(self, certificate=None):
        super().__init__(("127.0.0.1", 0), _Handler)
        if certificate:
            context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            context.load_cert_chain(*certificate)
            self.socket = context.wrap_socket(self.socket, server_side=True)
        self.endpoint = f"http{'s' * bool(certificate)}://127.0.0.1:{self.server_port}"
        self.url = f"s3://DUMMYKEYID:{SECRET}@{BUCKET}?endpoint={self.endpoint}"
        self.objects, self.errors, self.requests = {}, [], []
        self.region, self.wrong_region_status = "us-east-1", 301
        self.seconds_valid, self.keys_issued = 3600, 0
        self.domain, self.exchanges = "", []
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def handle_any(self):
        self.body = self.rfile.read(int(self.headers.get("content-length", 0)))
        status, body, headers = self.answer()
        body = body.encode() if isinstance(body, str) else body
        self.send_response(status)
        for name, value in {"content-length": len(body), "etag": '"1"', "last-modified": _DATE, **headers}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(b"" if self.command == "HEAD" else body)

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = handle_any

    def log_message(self, *_):
        pass

    def answer(self):
        if self.server.domain:
            if self.headers["host"] != f"{BUCKET}.{self.server.domain}":
                return *_error(400, "PathStyleRequestNotAllowed"), {}
            self.path = f"/{BUCKET}" + urlsplit(self.path)._replace(scheme="", netloc="").geturl()
        if self.path.startswith("/google/"):
            status, fields = self.google_token()
            return status, json.dumps(fields), {}
        return self.about_bucket() if self.path.startswith(f"/{BUCKET}") else (200, self.credentials(), {})

    def google_token(self):
        """Exchanges a workload's token as AIP-4117 says, renews a person's, or impersonates a service account."""
        cloud = self.server
        if self.path.endswith(":generateAccessToken"):
            token = self.headers["authorization"].replace("Bearer ", "impersonated-by-")
            return 200, {"accessToken": token, "expireTime": "2999-01-01T00:00:00Z"}
        cloud.exchanges.append(form := {name: value for name, (value,) in parse_qs(self.body.decode()).items()})
        if form.get("subject_token", "").strip() == "expired":
            return 400, {"error": "invalid_grant", "error_description": "The ID token has expired"}
        return 200, {"access_token": f"federated{len(cloud.exchanges)}", "expires_in": cloud.seconds_valid}

    def about_bucket(self):
        cloud, url = self.server, urlsplit(self.path)
        cloud.requests.append(Request(self.command, self.path, self.headers, time.monotonic()))
        name = unquote(url.path).removeprefix(f"/{BUCKET}/")
        authorization = self.headers.get("authorization", "")
        if not authorization.startswith("Bearer") and f"/{cloud.region}/s3/" not in authorization:
            code = {301: "PermanentRedirect", 400: "AuthorizationHeaderMalformed"}[cloud.wrong_region_status]
            return *_error(cloud.wrong_region_status, code), {"x-amz-bucket-region": cloud.region}
        if cloud.errors:
            return *_error(*cloud.errors.pop(0)), {}
        if self.command == "POST":
            return *_error(400, "InvalidArgument"), {}
        if "list-type" in url.query:
            return 200, _listing(cloud.objects, parse_qs(url.query)["prefix"][0]), {}
        if self.command == "PUT":
            is_conditional = self.headers.get("if-none-match") or self.headers.get("x-goog-if-generation-match")
            if is_conditional and name in cloud.objects:
                return *_error(412, "PreconditionFailed"), {}
            cloud.objects[name] = self.body
            return 200, "", {}
        if name not in cloud.objects:
            return *_error(404, "NoSuchKey"), {}
        if self.command == "DELETE":
            del cloud.objects[name]
            return 204, "", {}
        data = cloud.objects[name]
        if wanted := re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers.get("range", "")):
            first, last = int(wanted[1]), min(int(wanted[2] or len(data)), len(data) - 1)
            return 206, data[first : last + 1], {"content-range": f"bytes {first}-{last}/{len(data)}"}
        return 200, data, {}

    def credentials(self):
        """Issues a key whose id says which service gave it, and how many came before."""
        cloud = self.server
        cloud.keys_issued += 1
        ends = time.time() + cloud.seconds_valid
        date = time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(ends))
        if self.path.startswith("/federation/credentials"):
            keys = {"accessKeyId": f"SSO{cloud.keys_issued}", "secretAccessKey": SECRET, "sessionToken": "t"}
            return json.dumps({"roleCredentials": keys | {"expiration": int(ends * 1000)}})
        if self.path == "/container":
            keys = {"AccessKeyId": f"CONTAINER{cloud.keys_issued}", "SecretAccessKey": SECRET, "Token": "t"}
            return json.dumps(keys | {"Expiration": date})
        (action,) = parse_qs(self.body.decode())["Action"]
        keys = {"AccessKeyId": f"{action}{cloud.keys_issued}", "SecretAccessKey": SECRET, "SessionToken": "t"}
        fields = "".join(_tag(*each) for each in (keys | {"Expiration": date}).items())
        return _tag(f"{action}Response", _tag(f"{action}Result", _tag("Credentials", fields)))


def _tag(name, text):
    return f"<{name}>{text}</{name}>"


def _error(status, code):
    return status, _tag("Error", _tag("Code", code))


def _listing(objects, prefix):
    rows = (
        _tag("Key", name) + _tag("Size", len(data)) + _tag("LastModified", "1994-11-15T12:45:26Z")
        for name, data in objects.items()
        if name.startswith(prefix)
    )
    return _tag("ListBucketResult", "".join(_tag("Contents", row) for row in rows))
