"""Servers on loopback for remote data: MinIO, a proxy that counts, and HTTP that misbehaves."""

import contextlib
import hashlib
import http.client
import http.server
import os
import re
import shutil
import socket
import socketserver
import subprocess
import threading
import traceback
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import unquote, urlsplit

import botocore.config
import botocore.session
import pytest

from harness import free_port, wait_until

KEY, SECRET = "samerun-test-key", "samerun/test/secret"


def isolate(patch, home):
    """Hide the user's AWS settings, proxies and home folder from this process and its children."""
    for name in list(os.environ):
        if name.startswith(("AWS_", "FSSPEC_")) or name.lower().endswith("_proxy"):
            patch.delenv(name)
    patch.delenv("NETRC", raising=False)
    patch.setattr("fsspec.config.conf", {})
    patch.setenv("HOME", str(home))
    patch.setenv("BOTO_CONFIG", os.devnull)
    patch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    # So that a test which names no endpoint still stays on this host.
    patch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{free_port()}")


def everything_said(error):
    """Return the text of an exception and of all that is chained to it, even if suppressed."""
    if error is None:
        return ""
    own = "".join(traceback.format_exception_only(error)) + repr(error)
    return own + everything_said(error.__cause__) + everything_said(error.__context__)


class Minio:
    def __init__(self, folder):
        self._program = shutil.which(os.environ.get("SAMERUN_MINIO") or "minio")
        if self._program is None:
            reason = "minio is not on PATH, and SAMERUN_MINIO does not name it"
            (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)
        self._folder, self.port = folder, free_port()
        self.url = f"http://127.0.0.1:{self.port}"
        self.client = botocore.session.Session().create_client(
            "s3",
            endpoint_url=self.url,
            region_name="us-east-1",
            aws_access_key_id=KEY,
            aws_secret_access_key=SECRET,
            config=botocore.config.Config(retries={"total_max_attempts": 8}),
        )

    def start(self):
        env = {
            "PATH": os.environ["PATH"],
            "HOME": str(self._folder),
            "RES_OPTIONS": "attempts:0",
            "MINIO_ROOT_USER": KEY,
            "MINIO_ROOT_PASSWORD": SECRET,
            "MINIO_UPDATE": "off",
            "MINIO_BROWSER": "off",
            "MINIO_CALLHOME_ENABLE": "off",
        }
        command = [self._program, "server", "data", "--address", f"127.0.0.1:{self.port}"]
        with open(self._folder / "log", "ab") as log:
            self._process = subprocess.Popen(
                command, env=env, cwd=self._folder, stdin=subprocess.DEVNULL, stdout=log, stderr=log
            )
        wait_until(self._is_ready, "MinIO")

    def stop(self):
        self._process.kill()
        self._process.wait()

    def upload(self, bucket, objects):
        def put(key):
            self.client.put_object(Bucket=bucket, Key=key, Body=objects[key])

        with ThreadPoolExecutor(4) as pool:
            list(pool.map(put, objects))

    def upload_folder(self, bucket, folder):
        files = [path for path in folder.rglob("*") if path.is_file()]
        self.upload(bucket, {str(f.relative_to(folder.parent)): f.read_bytes() for f in files})
        return f"s3://{bucket}/{folder.name}"

    def _is_ready(self):
        assert self._process.poll() is None, (self._folder / "log").read_text()
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=5)
        with contextlib.closing(connection), contextlib.suppress(OSError):
            connection.request("GET", "/minio/health/cluster")
            return connection.getresponse().status == 200
        return False


class _Server(socketserver.ThreadingTCPServer):
    daemon_threads, request_queue_size = True, 128

    def __init__(self, handler):
        super().__init__(("127.0.0.1", 0), handler)
        self.url = f"http://127.0.0.1:{self.server_address[1]}"
        self.requests, self.connections = [], []

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.close()

    def close(self):
        self.shutdown()
        self.server_close()
        for connection in self.connections:
            with contextlib.suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)

    def verify_request(self, request, address):
        request.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.connections.append(request)
        return True

    def handle_error(self, request, address):
        """Clients hang up when they like."""


class Proxy(_Server):
    """Passes bytes to and from a port. It counts those that come back, and notes request lines."""

    def __init__(self, port):
        super().__init__(_Relay)
        self.port, self.sizes = port, []

    def reset(self):
        self.sizes.clear()
        self.requests.clear()


class _Relay(socketserver.BaseRequestHandler):
    def handle(self):
        with socket.create_connection(("127.0.0.1", self.server.port)) as upstream:
            back = threading.Thread(target=self._answer, args=(upstream,), daemon=True)
            back.start()
            with contextlib.suppress(OSError):
                while data := self.request.recv(1 << 16):
                    lines = re.findall(rb"^([A-Z]+ /\S*) HTTP/1.1\r$", data, re.MULTILINE)
                    self.server.requests += [line.decode() for line in lines]
                    upstream.sendall(data)
            upstream.shutdown(socket.SHUT_RDWR)
            back.join()

    def _answer(self, upstream):
        with contextlib.suppress(OSError):
            while data := upstream.recv(1 << 16):
                self.server.sizes.append(len(data))
                self.request.sendall(data)
            self.request.shutdown(socket.SHUT_RDWR)


class Scripted(_Server):
    """Answers with the status, headers and body that `answer(request)` returns."""

    def __init__(self, answer):
        super().__init__(_Answers)
        self.answer = answer


def part_of(data, request, headers):
    """Return the answer that serves a request's range of the data."""
    if not (span := re.fullmatch(r"bytes=(\d+)-(\d+)", request.headers.get("Range", ""))):
        return 200, headers, data
    start, stop = int(span[1]), min(int(span[2]) + 1, len(data))
    where = {"Content-Range": f"bytes {start}-{stop - 1}/{len(data)}"}
    return 206, headers | where, data[start:stop]


class Web(_Server):
    """Serves `files` by path, which is also enough for S3 URLs of single objects.

    Each GET takes the next of `faults`: a status, a status with headers, "cut", "short", "drop",
    "hang" or "whole".
    """

    def __init__(self):
        super().__init__(_Files)
        self.files, self.faults = {}, []
        self.has_ranges = self.has_etags = True
        self.etag = None
        self.last_headers = None


class _Files(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def log_message(self, *_):
        pass

    def do_HEAD(self):
        self._serve(None)

    def do_GET(self):
        self._serve(self.server.faults.pop(0) if self.server.faults else None)

    def _serve(self, fault):
        web = self.server
        web.last_headers = self.headers
        web.requests.append(f"{self.command} {self.path}")
        data = web.files.get(unquote(urlsplit(self.path).path))
        if fault == "hang":
            self.rfile.read()
        if fault in ("hang", "drop"):
            self.close_connection = True
            return None
        if isinstance(fault, tuple):
            return self._send(*fault, b"")
        if isinstance(fault, int) or data is None:
            return self._send(fault or 404, {}, b"")
        etag = web.etag or hashlib.md5(data).hexdigest()
        headers, status = {"ETag": f'"{etag}"'} if web.has_etags else {}, 200
        span = re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", ""))
        if span and web.has_ranges and fault != "whole":
            start, stop = int(span[1]), min(int(span[2]) + 1, len(data)) - (fault == "short")
            if start >= len(data):
                return self._send(416, {}, b"")
            headers["Content-Range"] = f"bytes {start}-{stop - 1}/{len(data)}"
            data, status = data[start:stop], 206
        return self._send(status, headers, data, is_cut=fault == "cut")

    def _send(self, status, headers, body, is_cut=False):
        self.send_response(status)
        for name, value in {**headers, "Content-Length": len(body)}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body[: len(body) // 2] if is_cut else body)
        self.close_connection = is_cut


class _Answers(_Files):
    def do_GET(self):
        self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.server.requests.append(f"{self.command} {self.path}")
        self._send(*self.server.answer(self))

    do_HEAD = do_PUT = do_GET
