"""The examples' fetcher, against a server on loopback."""

import hashlib
import importlib.util
import io
import re
import threading
import zipfile
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import pytest

CONTENT = b"cat K AE1 T\n"
FILE = ("cmudict", "cmudict.dict")


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.requests.append(self.path)
        status, body, length = self.server.reply
        self.send_response(status)
        self.send_header("Content-Length", str(length))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *args):
        pass


@pytest.fixture
def server():
    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.requests, server.reply = [], (200, CONTENT, len(CONTENT))
        thread = threading.Thread(target=server.serve_forever, args=(0.01,))
        thread.start()
        yield server
        server.shutdown()
        thread.join()


@pytest.fixture
def datasets(server, tmp_path, monkeypatch):
    """A fresh copy of the module, which knows no host but `server` and has an empty cache."""
    path = Path(__file__).parents[2] / "examples" / "datasets.py"
    spec = importlib.util.spec_from_file_location("example_datasets", path)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    module.HOST = module.ARCHIVE_HOST = f"http://127.0.0.1:{server.server_port}"
    module.SHA256["/".join(FILE)] = hashlib.sha256(CONTENT).hexdigest()
    monkeypatch.delenv("RNNBOOK_DATA", raising=False)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setenv("no_proxy", "*")
    return module


@pytest.fixture
def cached(tmp_path):
    return tmp_path.joinpath("keras-rnnbook", *FILE)


def files(folder):
    return [path for path in folder.rglob("*") if path.is_file()]


def test_downloads_once(datasets, server, cached):
    assert datasets.fetch(*FILE) == datasets.fetch(*FILE) == cached
    assert cached.read_bytes() == CONTENT
    assert list(cached.parent.iterdir()) == [cached]
    assert server.requests == [f"/{datasets.SOURCES['cmudict']}/cmudict.dict"]


def test_replaces_a_damaged_copy(datasets, cached):
    cached.parent.mkdir(parents=True)
    cached.write_bytes(CONTENT[:3])
    assert datasets.fetch(*FILE).read_bytes() == CONTENT


@pytest.mark.parametrize(
    ("reply", "reason"),
    [
        ((404, b"", 0), "404"),
        ((200, b"other", 5), "SHA-256"),
        ((200, CONTENT[:3], len(CONTENT)), "IncompleteRead"),
    ],
)
def test_failure_leaves_nothing_and_gives_advice_that_works(
    datasets, server, tmp_path, cached, reply, reason
):
    server.reply = reply
    with pytest.raises(OSError, match=reason) as caught:
        datasets.fetch(*FILE)
    assert f"{datasets.HOST}{server.requests[0]} by hand as {cached}" in str(caught.value)
    assert not files(tmp_path)

    cached.parent.mkdir(parents=True, exist_ok=True)
    cached.write_bytes(CONTENT)
    assert datasets.fetch(*FILE) == cached
    assert len(server.requests) == 1


def test_a_write_that_fails_halfway_leaves_nothing(datasets, tmp_path, monkeypatch):
    def write_half(path, content):
        path.write_text("cat")
        raise OSError("No space left on device")

    monkeypatch.setattr(Path, "write_bytes", write_half)
    with pytest.raises(OSError, match="No space"):
        datasets.fetch(*FILE)
    assert not files(tmp_path)


def test_own_folder_is_taken_as_it_is_and_never_filled(datasets, server, tmp_path, monkeypatch):
    monkeypatch.setenv("RNNBOOK_DATA", str(tmp_path / "own"))
    path = tmp_path.joinpath("own", *FILE)
    with pytest.raises(FileNotFoundError, match=re.escape(str(path))):
        datasets.fetch(*FILE)
    path.parent.mkdir(parents=True)
    path.write_text("dog D AO1 G\n")
    assert datasets.fetch(*FILE) == path
    assert not server.requests


def test_the_digits_are_checked_by_their_content_however_they_are_packed(datasets, server):
    def serve(recording, compression):
        with zipfile.ZipFile(packed := io.BytesIO(), "w", compression) as archive:
            archive.writestr("top/README.md", str(compression))
            archive.writestr("top/recordings/7_theo_0.wav", recording)
        server.reply = 200, packed.getvalue(), packed.tell()

    datasets.DIGITS_SHA256 = hashlib.sha256(b"7_theo_0.wavseven").hexdigest()
    serve(b"eight", zipfile.ZIP_STORED)
    with pytest.raises(OSError, match="SHA-256"):
        datasets.fetch_digits()
    serve(b"seven", zipfile.ZIP_DEFLATED)
    assert datasets.fetch_digits() == datasets.fetch_digits() == {"7_theo_0.wav": b"seven"}
    assert server.requests == [f"/{datasets.DIGITS_ARCHIVE}"] * 2


def test_unknown_file_lists_the_known_ones(datasets):
    with pytest.raises(ValueError, match=r"bike_sharing/hour\.csv"):
        datasets.fetch("bike_sharing", "day.csv")


def test_every_file_is_pinned_to_a_commit_and_a_digest(datasets):
    for name, digest in datasets.SHA256.items():
        assert re.fullmatch("[0-9a-f]{64}", digest)
        assert re.fullmatch("[0-9a-f]{40}", datasets.SOURCES[name.split("/")[0]].split("/")[2])
