"""Downloads, from a server on the loopback interface."""

import gzip
import hashlib
import http.server
import os
import threading
import time
from pathlib import Path

import numpy as np
import pytest

from tests.helpers.common import ROOT
from tests.helpers.datafiles import idx, put
from tipe.data import load
from tipe.data.sources import downloads
from tipe.errors import DataError, FileError

CONTENT = {
    name: idx(np.arange(4 * 784).reshape(4, 28, 28) % 251 if "images" in name else [0, 1, 1, 0])
    for name in downloads.SOURCES["mnist"].files
}


@pytest.fixture
def serve(monkeypatch):
    """Points "mnist" at sources that behave as their names say, and returns the list of requests."""
    requests = []

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            requests.append(self.path)
            _, kind, name = self.path.split("/")
            if kind == "silent":
                return time.sleep(1)
            body = (
                b"<html>Log in</html>" if kind == "portal" else gzip.compress(CONTENT[name] + b"!" * (kind == "wrong"))
            )
            self.send_response(404 if kind == "missing" else 200)
            self.send_header("Content-Length", len(body))
            self.end_headers()
            self.wfile.write(body[:20] if kind == "cut" else body)

    def point(*kinds):
        urls = tuple(f"http://127.0.0.1:{server.server_port}/{kind}/" for kind in kinds)
        hashes = {name: hashlib.sha256(content).hexdigest() for name, content in CONTENT.items()}
        monkeypatch.setitem(downloads.SOURCES, "mnist", downloads.Source(urls, hashes))
        return requests

    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setattr(downloads, "TIMEOUT", 0.5)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield point
        server.shutdown()


@pytest.mark.parametrize("sources", [["good"], ["missing", "good"], ["cut", "good"], ["wrong", "good"]])
def test_a_set_is_downloaded_once(sources, serve):
    requests = serve(*sources)
    for _ in range(2):
        assert load("mnist").train.labels.tolist() == [0, 1, 1, 0]
        assert len(requests) == 4 * len(sources)


@pytest.mark.parametrize(
    ("source", "complaint"),
    [
        ("missing", "404"),
        ("wrong", "checksum"),
        ("cut", "broken|truncated"),
        ("portal", "HTML"),
        ("silent", "timed out"),
    ],
)
def test_a_failure_says_which_files_to_put_where(source, complaint, serve):
    serve(source)
    with pytest.raises(FileError, match=rf"(?s)({complaint}).*t10k-labels-idx1-ubyte.gz.*put them in .*cache.mnist"):
        load("mnist")
    assert os.listdir("cache/mnist") == []


def test_files_put_there_by_hand_are_verified(serve):
    requests = serve("good")
    for name, content in CONTENT.items():
        put(f"cache/mnist/{name}", content)
    assert len(load("mnist").test) == 4
    put("cache/mnist/t10k-labels-idx1-ubyte.gz", idx([1, 1, 1, 1]))
    with pytest.raises(DataError, match="wrong checksum"):
        load("mnist")
    assert requests == []


def test_a_path_is_never_downloaded(serve):
    requests = serve("good")
    for source in ("./mnist", Path("mnist"), "MNIST"):
        with pytest.raises(FileError):
            load(source)
    assert requests == []


def test_the_checksums_are_those_of_mnist():
    for name, checksum in downloads.SOURCES["mnist"].files.items():
        assert hashlib.sha256(gzip.decompress((ROOT / "datasets/mnist" / name).read_bytes())).hexdigest() == checksum
