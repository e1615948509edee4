"""Downloads, from a server of our own on loopback."""

import gzip
import hashlib
import http.server
import struct
import threading

import pytest

import mlrun
from mlrun.data.builtin import MNIST

IMAGES = struct.pack(">HBB3I", 0, 8, 3, 20, 4, 4) + bytes(range(160)) * 2
LABELS = struct.pack(">HBBI", 0, 8, 1, 20) + bytes(range(10)) * 2
FILES = {stem: IMAGES if "images" in stem else LABELS for stem in MNIST.checksums}


class Mirror(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.requests.append(self.path)
        content, fault = FILES[self.path[1:-3]], self.server.fault
        body = {"page": b"<html>Log in</html>", "other": gzip.compress(content + b"!")}.get(
            fault, gzip.compress(content)
        )
        self.send_response(404 if fault == "missing" else 200)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body[:20] if fault == "cut" else body)

    def log_message(self, *arguments):
        pass


@pytest.fixture
def mirror(project, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setattr(MNIST, "checksums", {stem: hashlib.sha256(raw).hexdigest() for stem, raw in FILES.items()})
    with http.server.HTTPServer(("127.0.0.1", 0), Mirror) as server:
        server.requests, server.fault = [], None
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        server.train = lambda: mlrun.train("mnist_mlp", [f"data.mirror=http://127.0.0.1:{server.server_port}"])
        yield server
        server.shutdown()


def test_files_are_fetched_once(mirror):
    assert mirror.train().metrics == mirror.train().metrics
    assert sorted(mirror.requests) == sorted(f"/{stem}.gz" for stem in FILES)


@pytest.mark.parametrize("fault", ["missing", "cut", "page", "other"])
def test_a_bad_download_leaves_nothing_and_can_be_tried_again(mirror, project, fault):
    mirror.fault = fault
    with pytest.raises(mlrun.InputError, match=r"Could not download.*data.root"):
        mirror.train()
    assert not [path for path in project.rglob("*") if path.is_file()]
    mirror.fault = None
    assert mirror.train().status == "completed"
