"""Servers on this machine, for shards."""

import os
import re
import shutil
import socket
import threading
import time
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

import boto3
import pytest
import requests
from helpers import spawn, wait_until

needs_minio = pytest.mark.skipif(
    not shutil.which("minio"), reason="needs MinIO: micromamba install -c conda-forge minio-server"
)


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def do_GET(self):
        server, url = self.server, urlsplit(self.path)
        path, fault = server.folder / unquote(url.path[1:]), next(server.faults, None)
        server.asked.append(self.path)
        server.tokens.add(self.headers["Authorization"])
        if fault == "limited":
            self.send_response(429)
            self.send_header("Retry-After", 70)
            self.send_header("Content-Length", 0)
            return self.end_headers()
        if fault == "busy" or not path.is_file():
            return self.send_error(503 if fault == "busy" else 404)
        data = path.read_bytes()
        span = (
            re.match(r"bytes=(\d+)-(\d*)", self.headers["Range"] or "") if server.ranges else None
        )
        self.send_response(206 if span else 200)
        if span:
            start, last = int(span[1]), min(int(span[2] or len(data)), len(data) - 1)
            self.send_header("Content-Range", f"bytes {start}-{last}/{len(data)}")
            data = data[start : last + 1]
        self.send_header("Content-Length", len(data))
        self.send_header("ETag", path.stat().st_mtime_ns)
        self.end_headers()
        self.wfile.write(data[: len(data) // 2] if fault else data)
        time.sleep(0.5 if fault == "stall" else 0)
        self.close_connection = bool(fault)

    def handle(self):
        with suppress(ConnectionError):
            super().handle()

    def log_message(self, *_):
        pass


@contextmanager
def http_server(folder, faults=(), ranges=True):
    """`faults` gives each request's fate in turn: drop, stall, busy, limited or None."""
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.folder, server.faults, server.ranges, server.asked = folder, iter(faults), ranges, []
        server.tokens = set()
        server.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()


@contextmanager
def minio(folder):
    """A real S3 server, and the variables that lead boto3 to it and nowhere else."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"
    settings = {
        **dict.fromkeys(("MINIO_ROOT_USER", "AWS_ACCESS_KEY_ID"), "tester"),
        **dict.fromkeys(("MINIO_ROOT_PASSWORD", "AWS_SECRET_ACCESS_KEY"), "only-for-tests"),
        **dict.fromkeys(("MINIO_UPDATE", "MINIO_BROWSER"), "off"),
        "AWS_ENDPOINT_URL": f"http://{address}",
        "AWS_EC2_METADATA_DISABLED": "true",
    }

    def ready():
        with suppress(requests.ConnectionError):
            return requests.get(f"http://{address}/minio/health/cluster").ok

    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith("AWS_")]:
            patch.delenv(name)
        for name, value in settings.items():
            patch.setenv(name, value)
        options = "--address", address, "--certs-dir", folder / "certs"
        server = spawn("minio", "server", *options, folder / "s3", log=folder / "minio.log")
        try:
            wait_until(ready, seconds=60, every=0.2)
            yield boto3.Session().client("s3")
        finally:
            server.kill()
            server.wait()
