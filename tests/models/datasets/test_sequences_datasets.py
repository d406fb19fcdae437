import functools
import gzip
import hashlib
import http.server
import io
import threading
import zipfile

import pooch
import pytest

from graphdl.models.datasets import load_atis, load_atis_slots, load_ewt, load_sst, text

ATIS = "BOS cheapest fare to oslo EOS\t O O O O B-city atis_airfare\nBOS list flights EOS\tO O O atis_flight\n"
WORDS = [("1-2", "can't", "_"), ("1", "ca", "AUX"), ("2", "n't", "PART"), ("2.1", "go", "VERB"), ("3", "_", "SYM")]
EWT = "# text = can't _\n" + "".join(f"{i}\t{form}\t_\t{tag}" + "\t_" * 6 + "\n" for i, form, tag in WORDS) + "\n"
SST = "(3 (2 8\u00a01/2) (4 shines))\r\n(0 dull)\r\n"
FILES = {f"atis/{name}": ATIS for name in text.ATIS_FILES} | {f"ud-english-ewt/{name}": EWT for name in text.EWT_FILES}
SST_NAMES = "train.txt", "dev.txt", "test.txt"


def write(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content)
    return "sha256:" + hashlib.sha256(content).hexdigest()


@pytest.fixture(autouse=True)
def server(tmp_path, monkeypatch):
    """Every address points at a loopback server of the folder `served`."""
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path / "served")
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as httpd:
        threading.Thread(target=httpd.serve_forever, args=(0.01,), daemon=True).start()
        for name, place in ("ATIS_URL", "atis/"), ("EWT_URL", "ud-english-ewt/"), ("SST_URL", "trees.zip"):
            monkeypatch.setattr(text, name, f"http://127.0.0.1:{httpd.server_port}/{place}")
        monkeypatch.setattr(pooch, "os_cache", lambda name: tmp_path / "cache")
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setenv("GRAPHDL_DATA", str(tmp_path / "own"))
        yield
        httpd.shutdown()


def assert_all_load():
    atis, ewt, sst = load_atis(), load_ewt(), load_sst()
    assert [(X, y.tolist()) for X, y in atis] == [
        (["cheapest fare to oslo", "list flights"], ["atis_airfare", "atis_flight"])
    ] * 2
    words = [["cheapest", "fare", "to", "oslo"], ["list", "flights"]]
    assert load_atis_slots() == ((words, [["O", "O", "O", "B-city"], ["O", "O"]]),) * 2
    assert ewt == (([["ca", "n't", "_"]], [["AUX", "PART", "SYM"]]),) * 3
    assert [(X[0].words(), y.tolist()) for X, y in sst] == [(["8\u00a01/2", "shines"], [3, 0])] * 3


@pytest.mark.parametrize(("mark", "newline"), [("", "\n"), ("\ufeff", "\r\n")])
def test_own_gzipped_files(tmp_path, mark, newline):
    for name, content in (FILES | {f"sst/{name}": SST for name in SST_NAMES}).items():
        write(tmp_path / "own" / f"{name}.gz", gzip.compress((mark + content.replace("\n", newline)).encode()))
    assert_all_load()


def test_downloads_are_checked(tmp_path, monkeypatch):
    sums = {name.partition("/")[2]: write(tmp_path / "served" / name, x.encode()) for name, x in FILES.items()}
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
        for name in SST_NAMES:
            archive.writestr(f"trees/{name}", SST)
    checksum = write(tmp_path / "served" / "trees.zip", buffer.getvalue())
    for load in load_atis, load_ewt, load_sst:
        with pytest.raises(OSError, match="not the expected file"):
            load()
    monkeypatch.setattr(text, "SST_CHECKSUM", checksum)
    for table in "ATIS_FILES", "EWT_FILES":
        monkeypatch.setattr(text, table, {name: sums[name] for name in getattr(text, table)})
    assert_all_load()


@pytest.mark.parametrize("content", [b"<html>Not found</html>\n", b"", b"\xff\xfe"])
@pytest.mark.parametrize(
    ("load", "name"),
    [
        (load_atis, "atis/atis.train.w-intent.iob.gz"),
        (load_ewt, "ud-english-ewt/en_ewt-ud-train.conllu.gz"),
        (load_sst, "sst/train.txt.gz"),
        (load_sst, "sst/trainDevTestTrees_PTB.zip"),
    ],
)
def test_a_damaged_file_is_named(tmp_path, load, name, content):
    write(tmp_path / "own" / name, gzip.compress(content))
    with pytest.raises(ValueError, match=f"{name.partition('/')[2]} is damaged"):
        load()
