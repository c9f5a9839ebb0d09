import collections
import hashlib
import http.server
import io
import socket
import tarfile
import threading

import pytest

import jaxnets as jn
from jaxnets._io import downloads
from jaxnets.datasets import _digits, _topics
from tests.experiments.support import write_digits
from tests.support import CLASSES, SAMPLE, write_set

ROWS = b'"1","downloaded","words"\n' * 50
FILES = ("train.csv", "test.csv")


def archive():
    with tarfile.open(fileobj=(buffer := io.BytesIO()), mode="w:gz") as tar:
        for name in (*FILES, "readme.txt"):
            member = tarfile.TarInfo(f"ag_news_csv/{name}")
            member.size = len(rows := b'"2","mirrored","words"\n')
            tar.addfile(member, io.BytesIO(rows))
    return buffer.getvalue()


ARCHIVE = archive()


class Handler(http.server.BaseHTTPRequestHandler):
    """The first part of the path says how to behave."""

    def do_HEAD(self):
        self.server.requests.append(self.path)
        manner = self.path.split("/")[1]
        body = {"mirror": ARCHIVE, "wrong": ROWS.upper()}.get(manner, ROWS)
        body = self.server.files.get(self.path, body)
        self.send_response(404 if manner == "absent" else 200)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body[:240] if manner in ("cut", "stalled") else body)
            if manner == "stalled":
                self.rfile.read()

    do_GET = do_HEAD

    def log_message(self, *args):
        pass


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    """An empty cache, with no data folder and none of the real addresses."""
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.delenv("JAXNETS_DATA", raising=False)
    monkeypatch.setattr(_topics, "_AG_NEWS_SOURCES", ())
    assert downloads.cache_folder().is_relative_to(tmp_path)
    return downloads.cache_folder() / "ag_news"


@pytest.fixture
def server(cache, monkeypatch):
    monkeypatch.delenv("JAXNETS_OFFLINE")
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.requests, server.files = [], {}
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture
def offer(server, monkeypatch):
    def offer(test, mirror="absent", port=server.server_port):
        home, md5 = f"http://127.0.0.1:{port}", f"md5:{hashlib.md5(ROWS).hexdigest()}"
        sources = (
            {f"{home}/good/train.csv": md5, f"{home}/{test}/test.csv": md5},
            {f"{home}/{mirror}/set.tgz": f"sha256:{hashlib.sha256(ARCHIVE).hexdigest()}"},
        )
        monkeypatch.setattr(_topics, "_AG_NEWS_SOURCES", sources)

    return offer


def first_word(folder=None):
    return jn.datasets.ag_news(folder).train.texts[0].split()[0]


def test_the_order_in_which_data_is_looked_for(offer, server, cache, tmp_path, monkeypatch, capsys):
    offer("good")
    write_set(cache, "cached")
    monkeypatch.setenv("JAXNETS_DATA", str(write_set(tmp_path / "r" / "ag_news", "shared").parent))
    assert first_word(write_set(tmp_path / "given", "given")) == "given"
    assert first_word() == "shared"
    (tmp_path / "r" / "ag_news" / "test.csv").unlink()
    assert first_word() == "cached"
    assert "JAXNETS_DATA is set, but" in capsys.readouterr().err
    assert not server.requests
    (cache / "test.csv").unlink()
    assert first_word() == "downloaded"


def test_a_wrong_folder_never_falls_back(cache, tmp_path):
    write_set(cache)
    with pytest.raises(ValueError, match="absent is not a folder"):
        jn.datasets.ag_news(tmp_path / "absent")
    with pytest.raises(ValueError, match=r"has no train\.csv or test\.csv"):
        jn.datasets.ag_news(tmp_path)


def test_a_download_happens_once(offer, server, cache):
    offer("good")
    assert jn.datasets.ag_news().name == "ag_news"
    assert {path.name: path.read_bytes() for path in cache.iterdir()} == dict.fromkeys(FILES, ROWS)
    server.requests.clear()
    assert first_word() == "downloaded"
    assert not server.requests


def test_the_mirror_stands_in_for_both_files(offer, cache):
    offer("cut", mirror="mirror")
    data = jn.datasets.ag_news()
    assert data.train == data.test == (["mirrored words"], ["Sports"])
    assert {path.name for path in cache.iterdir()} == set(FILES)


@pytest.mark.parametrize(
    ("manner", "reason"),
    [
        ("cut", "transfer cut off"),
        ("stalled", "transfer cut off"),
        ("wrong", "wrong checksum"),
        ("absent", "HTTP 404"),
    ],
)
def test_a_failed_download_leaves_nothing(manner, reason, offer, cache, capsys, monkeypatch):
    if manner == "stalled":
        monkeypatch.setattr(downloads, "STALL_SECONDS", 1.0)
    offer(manner)
    assert jn.datasets.ag_news().name == "sample"
    assert f"/{manner}/test.csv: {reason}" in capsys.readouterr().err
    assert not list(cache.parent.rglob("*"))


def test_a_server_that_never_answers(offer, cache, capsys, monkeypatch):
    monkeypatch.setattr(downloads, "ANSWER_SECONDS", 0.1)
    with socket.create_server(("127.0.0.1", 0)) as silent:
        offer("good", port=silent.getsockname()[1])
        assert jn.datasets.ag_news().name == "sample"
    assert capsys.readouterr().err.count(": no answer") == 2
    assert not list(cache.parent.rglob("*"))


def test_a_cache_that_cannot_be_written(offer, cache, capsys):
    offer("good")
    cache.parent.mkdir(parents=True)
    cache.touch()
    assert jn.datasets.ag_news().name == "sample"
    assert f"cannot be stored in {cache}" in capsys.readouterr().err


def test_offline_asks_no_server_and_says_how_to_get_the_data(offer, server, monkeypatch, capsys):
    offer("good")
    monkeypatch.setenv("JAXNETS_OFFLINE", "1")
    assert jn.datasets.ag_news().name == "sample"
    assert not server.requests
    out, err = capsys.readouterr()
    assert not out
    assert all(word in err for word in ("JAXNETS_OFFLINE", "SAMPLE", "model-written", "--data"))


def test_the_sample_is_named_so_however_it_is_reached_and_is_balanced():
    data = jn.datasets.ag_news(SAMPLE)
    assert data.name == "sample"
    assert len({*data.train.texts, *data.test.texts}) == 640
    assert collections.Counter(data.train.labels + data.test.labels) == dict.fromkeys(CLASSES, 160)


def test_mnist_is_downloaded_once_and_found_as_the_others_are(server, cache, tmp_path, monkeypatch):
    write_digits(tmp_path / "served")
    server.files = {f"/mnist/{p.name}": p.read_bytes() for p in (tmp_path / "served").iterdir()}
    source = {
        f"http://127.0.0.1:{server.server_port}{path}": f"md5:{hashlib.md5(body).hexdigest()}"
        for path, body in server.files.items()
    }
    monkeypatch.setattr(_digits, "_MNIST_SOURCES", (source,))
    assert len(jn.datasets.mnist().train.images) == 48
    server.requests.clear()
    assert jn.datasets.mnist().folder == cache.with_name("mnist")
    monkeypatch.setenv("JAXNETS_DATA", str(tmp_path))
    assert (tmp_path / "served").rename(tmp_path / "mnist") == jn.datasets.mnist().folder
    assert not server.requests
