"""Object storage on loopback: a real S3 server, and a mock that lists and reads as Google's and Azure's do."""

import hashlib
import json
import os
import shutil
import socket
import threading
import urllib.request
from contextlib import ExitStack, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import parse_qs, quote, unquote, urlsplit
from xml.sax.saxutils import escape

import pytest

from kit.processes import PATIENCE_S, Process, eventually, is_listening

KEYS = {"AWS_ACCESS_KEY_ID": "dummy", "AWS_SECRET_ACCESS_KEY": "dummysecret"}
CLOUD_VARIABLES = ("AWS_", "GOOGLE_", "AZURE_", "TRITON_", "IDENTITY_", "GCE_")

_DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))


class Seaweed(Process):
    """It has one bucket, `models`, for the holder of KEYS."""

    def __init__(self, folder):
        places = os.pathsep.join([os.environ["PATH"], str(Path(__file__).parents[2] / ".tools/seaweedfs/bin")])
        if not (weed := shutil.which("weed", path=places)):
            pytest.skip("this needs SeaweedFS; run scripts/install-servers")
        with ExitStack() as stack:
            names = [f"{part}.port{end}" for part in ("master", "volume", "filer", "s3") for end in ("", ".grpc")]
            ports = {x: stack.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for x in names}
        key, secret = KEYS.values()
        holder = {"name": "tests", "credentials": [{"accessKey": key, "secretKey": secret}], "actions": ["Admin"]}
        (folder / "keys.json").write_text(json.dumps({"identities": [holder]}))
        options = {"dir": folder, "ip": "127.0.0.1", "ip.bind": "127.0.0.1", "s3.config": folder / "keys.json"}
        options |= {"s3.port.iceberg": 0, "master.volumeSizeLimitMB": 64, "master.telemetry": "false", **ports}
        options |= {"filer.localSocket": folder / "filer", "s3.localSocket": folder / "s3"}
        # Its volumes stall for the first 20 s, so objects are put straight into the filer's own store.
        options |= {"filer.saveToFilerLimit": 2**25, "filer.maxMB": 32}
        command = [weed, "server", "-s3", *(f"-{name}={value}" for name, value in options.items())]
        super().__init__(command, folder / "weed.log")
        self.host, self._ports = f"127.0.0.1:{ports['s3.port']}", ports
        self.wait_for_log("Start Seaweed S3 API Server")
        eventually(self._takes_objects)

    def put(self, key, data):
        self._ask_filer("PUT", quote(key), data)

    def remove(self, prefix):
        self._ask_filer("DELETE", f"{quote(prefix)}?recursive=true")

    def upload(self, folder, prefix):
        for path in sorted(folder.rglob("*")):
            if path.is_file():
                self.put(f"{prefix}/{path.relative_to(folder)}", path.read_bytes())

    def stop(self):
        self.child.kill()  # it takes ten seconds to end by itself
        for port in self._ports.values():
            for left in Path("/tmp").glob(f"seaweedfs-*-grpc-{port}.sock"):
                left.unlink()
        return self.child.wait()

    def _takes_objects(self):
        with suppress(OSError):
            self.put("ready", b"1")
            return is_listening(self._ports["s3.port"])
        return False

    def _ask_filer(self, method, path, data=None):
        url = f"http://127.0.0.1:{self._ports['filer.port']}/buckets/models/{path}"
        _DIRECT.open(urllib.request.Request(url, data, method=method), timeout=PATIENCE_S).close()


class MockCloud(ThreadingHTTPServer):
    """One bucket, `models`, with the keys and bytes in `objects`. It checks no signature, and notes each."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.objects, self.signatures, self.reads = {}, set(), []
        self.before_read = lambda key: None
        self.refusal = 403  # of a request with no signature

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        url, objects = urlsplit(self.path), self.server.objects
        query, key = parse_qs(url.query), unquote(url.path).removeprefix("/models").lstrip("/")
        self.server.signatures.add(self.headers.get("Authorization", ""))
        if "Authorization" not in self.headers:
            return self._send(self.server.refusal, b"")
        if not key:
            listed = {name: data for name, data in objects.items() if name.startswith(query.get("prefix", [""])[0])}
            return self._send(200, (_azure_listing if "comp" in query else _s3_listing)(listed).encode())
        self.server.before_read(key)
        self.server.reads.append(key)
        if key not in objects or self.headers["If-Match"].strip('"') != _tag(objects[key]):
            return self._send(412 if key in objects else 404, b"")
        first, last = map(int, self.headers["Range"].removeprefix("bytes=").split("-"))
        headers = {"Content-Range": f"bytes {first}-{last}/{len(objects[key])}", "ETag": f'"{_tag(objects[key])}"'}
        return self._send(206, objects[key][first : last + 1], headers | {"Last-Modified": _HTTP_DATE})

    def _send(self, status, body, headers=None):
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **(headers or {})}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


_HTTP_DATE = "Wed, 01 Jan 2025 00:00:00 GMT"


def _tag(data):
    return hashlib.sha256(data).hexdigest()[:16]


def _s3_listing(objects):
    rows = (
        f"<Contents><Key>{escape(key)}</Key><Size>{len(data)}</Size><ETag>&quot;{_tag(data)}&quot;</ETag>"
        "<LastModified>2025-01-01T00:00:00.000Z</LastModified></Contents>"
        for key, data in objects.items()
    )
    return f"<ListBucketResult>{''.join(rows)}</ListBucketResult>"


def _azure_listing(objects):
    rows = (
        f"<Blob><Name>{escape(key)}</Name><Properties><Last-Modified>{_HTTP_DATE}</Last-Modified>"
        f"<Etag>{_tag(data)}</Etag><Content-Length>{len(data)}</Content-Length>"
        "<Content-Type>application/octet-stream</Content-Type></Properties></Blob>"
        for key, data in objects.items()
    )
    return f"<EnumerationResults><Prefix/><Blobs>{''.join(rows)}</Blobs><NextMarker/></EnumerationResults>"
