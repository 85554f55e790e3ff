import io
import json
import shutil
import tarfile
import threading
import zipfile
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import pytest
from kagglesdk import kaggle_env

from vendimia import progress, storage
from vendimia.config.schema import Dataset
from vendimia.data import archives
from vendimia.data.scan import scan
from vendimia.data.synthetic import draw_set
from vendimia.errors import TransientError, UserError
from vendimia.layout import Workspace
from vendimia.parallel import ordered_map
from vendimia.processes import free_port


@pytest.fixture
def look(tmp_path):
    def rows(source, **settings):
        return [e.row for e in scan(Workspace(tmp_path / "ws"), "d", Dataset(source=str(source), **settings)).found]

    return rows


def labelled(rows):
    return sorted((row.hash, row.label) for row in rows if row.status == "ok")


@pytest.mark.parametrize("kind", ["zip", "tar", "gztar"])
def test_an_archive_is_its_folder(look, leaves, tmp_path, kind):
    archive = shutil.make_archive(tmp_path / "packed", kind, leaves.parent, leaves.name)
    assert labelled(look(archive)) == labelled(look(leaves))


def test_a_csv_is_its_folder_whatever_the_case(look, leaves, tmp_path):
    (tmp_path / "in").mkdir()
    (tmp_path / "in/Pics").symlink_to(leaves)
    files = sorted(leaves.glob("*/*"))
    lines = [
        f"pics\\{f.parent.name}\\{f.name.upper()};{f.parent.name.title() if i % 9 == 0 else f.parent.name}"
        for i, f in enumerate(files)
    ]
    (tmp_path / "in/labels.csv").write_text(
        "\n".join(["file;label", *lines, "gone.jpg;rot", "labels.csv;", "Total: 76;"])
    )
    rows = look(tmp_path / "in/labels.csv")
    assert labelled(rows) == labelled(look(leaves))
    assert [row.status for row in rows if row.status != "ok"] == ["unreadable: no such file", "no label"]


def test_a_group_is_one_however_it_is_typed(look, leaves, tmp_path):
    lines = [
        f"{file},{file.parent.name},{['Leaf 1', 'leaf  1'][n % 3 == 0]}" for n, file in enumerate(leaves.glob("*/*"))
    ]
    (tmp_path / "labels.csv").write_text("\n".join(["file,label,group", *lines]))
    assert {row.group for row in look(tmp_path / "labels.csv")} == {"Leaf 1"}


def test_groups_from_names_and_renamed_classes(look, leaves):
    rows = look(leaves, group_pattern=r"(\w+)/leaf-(\d{3})", rename={"Rot": "black rot"})
    assert (rows[-1].group, rows[-1].label) == ("rot/002", "black rot")
    with pytest.raises(UserError, match="matches no file"):
        look(leaves, group_pattern="shoot")


@pytest.mark.parametrize(
    ("counts", "message"),
    [({}, "is empty"), ({"a": 5}, "at least two classes"), ({"a": 5, "b": 2}, "'b' has only 2 usable pictures")],
)
def test_too_little_says_what_is_needed(look, tmp_path, counts, message):
    (tmp_path / "few").mkdir()
    draw_set(tmp_path / "few", counts)
    with pytest.raises(UserError, match=message):
        look(tmp_path / "few")


@pytest.mark.parametrize("name", ["../escaped.jpg", "a/../../escaped.jpg", "..\\escaped.jpg", "{tmp}/escaped.jpg"])
def test_no_entry_is_written_outside(look, tmp_path, name):
    with zipfile.ZipFile(tmp_path / "bad.zip", "w") as archive:
        archive.writestr(name.format(tmp=tmp_path), b"x")
    with pytest.raises(UserError, match="points outside"):
        look(tmp_path / "bad.zip")
    assert not list(tmp_path.rglob("escaped.jpg"))


def test_a_link_in_a_tar_is_not_followed(tmp_path):
    (tmp_path / "private").write_text("private")
    link = tarfile.TarInfo("a/link.jpg")
    link.type, link.linkname = tarfile.SYMTYPE, str(tmp_path / "private")
    with tarfile.open(tmp_path / "links.tar", "w") as archive:
        archive.addfile(link)
    archives.unpack(tmp_path / "links.tar", tmp_path / "out", "links.tar")
    assert (tmp_path / "out/a/link.jpg").read_bytes() == b""


@pytest.mark.parametrize("kind", ["zip", "gztar"])
def test_an_archive_that_expands_too_far_is_refused(look, tmp_path, monkeypatch, kind):
    monkeypatch.setattr(archives, "ALWAYS_ALLOWED", 1000)
    (tmp_path / "zeros").mkdir()
    (tmp_path / "zeros/big").write_bytes(bytes(5_000_000))
    with pytest.raises(UserError, match="unpacks to more than"):
        look(shutil.make_archive(tmp_path / "bomb", kind, tmp_path / "zeros"))


def test_a_damaged_archive_is_named(look, tmp_path):
    (tmp_path / "cut.zip").write_bytes(b"PK\x03\x04 and no more")
    with pytest.raises(UserError, match=r"cut\.zip cannot be unpacked"):
        look(tmp_path / "cut.zip")


def test_s3_is_listed_past_one_page(look, bucket):
    keys = [f"{bucket}/p/{'ab'[n % 2]}/{n}.jpg" for n in range(1010)] + [f"{bucket}/p2/c/1.jpg"]
    list(ordered_map(lambda key: storage.write(key, key.encode()), keys, 4))
    rows = look(f"{bucket}/p")
    assert (len(rows), {row.label for row in rows}) == (1010, {"a", "b"})
    with pytest.raises(UserError, match="NoSuchBucket"):
        look("s3://no-such-bucket/p")


def test_another_fsspec_store_is_a_source(look, leaves, tmp_path):
    store = f"memory://{tmp_path.name}"
    files = [entry.name for entry in storage.walk(str(leaves))]
    for file in files:
        storage.copy(str(leaves / file), f"{store}/p/{file}")
    storage.copy(shutil.make_archive(tmp_path / "p", "zip", leaves), f"{store}/p.zip")
    table = "file,label\n" + "".join(f"./p/{file},{file.partition('/')[0]}\n" for file in files)
    storage.write(f"{store}/labels.csv", table.encode())
    assert [(row.file, row.label) for row in look(f"{store}/p")] == [(row.file, row.label) for row in look(leaves)]
    assert labelled(look(f"{store}/p.zip")) == labelled(look(leaves))
    assert [row.status for row in look(f"{store}/labels.csv")] == ["ok"] * len(files)


@pytest.mark.parametrize(
    ("source", "message"),
    [("http://127.0.0.1:9/p.zip", "is not a source"), ("file:///p", "is not a source"), ("s4://b/p", "Cannot open s4")],
)
def test_a_url_of_no_object_store_is_refused(look, source, message):
    with pytest.raises(UserError, match=message):
        look(source)


@pytest.fixture
def kaggle(leaves, tmp_path, monkeypatch):
    """The two calls of Kaggle's API that kagglehub makes for a data set. Tests may change what it yields."""
    content = io.BytesIO()
    with zipfile.ZipFile(content, "w") as archive:
        for file in leaves.glob("*/*"):
            archive.write(file, file.relative_to(leaves.parent))

    state, over = SimpleNamespace(version=3, stalls_in=None, damage=None), threading.Event()

    class Api(BaseHTTPRequestHandler):
        def do_POST(self):
            known = json.loads(self.rfile.read(int(self.headers["Content-Length"])))["datasetSlug"] == "leaves"
            is_download = known and self.path.endswith("DownloadDataset")
            if state.stalls_in == "answer":
                over.wait()
                return
            body = content.getvalue() if is_download else json.dumps({"currentVersionNumber": state.version}).encode()
            self.send_response(200 if known else 404)
            if is_download and state.damage:
                body = b"<html>" if state.damage == "no archive" else body[:200] + bytes(99) + body[299:]
            if state.damage == "checksum":
                self.send_header("x-goog-hash", "md5=AAAAAAAAAAAAAAAAAAAAAA==")
            self.send_header("Content-Type", "application/zip" if is_download else "application/json")
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            if is_download and state.stalls_in == "download":
                self.wfile.write(body[:1000])
                over.wait()
            else:
                self.wfile.write(body)

        def log_message(self, *args):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Api) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        monkeypatch.setitem(
            kaggle_env._env_to_endpoint, kaggle_env.KaggleEnv.PROD, f"http://127.0.0.1:{server.server_port}"
        )
        monkeypatch.setenv("KAGGLEHUB_CACHE", str(tmp_path / "kagglehub"))
        monkeypatch.setenv("HOME", str(tmp_path))
        yield state
        over.set()
        server.shutdown()


def test_kaggle_through_kagglehub(look, leaves, kaggle):
    assert labelled(look("kaggle:owner/leaves")) == labelled(look(leaves))
    with pytest.raises(UserError, match="Kaggle has no data set owner/other"):
        look("kaggle:owner/other")


@pytest.mark.parametrize("where", ["answer", "download"])
def test_a_stalled_kaggle_is_given_up_and_the_next_try_works(look, leaves, kaggle, monkeypatch, where):
    with monkeypatch.context() as patch:
        patch.setattr("vendimia.data.kaggle.TIMEOUT_SECONDS", 0.3)
        kaggle.stalls_in = where
        with pytest.raises(TransientError, match="Could not download owner/leaves from Kaggle"):
            look("kaggle:owner/leaves")
    kaggle.stalls_in = None
    assert labelled(look("kaggle:owner/leaves")) == labelled(look(leaves))


@pytest.mark.parametrize("damage", ["checksum", "bad archive", "no archive"])
def test_a_damaged_download_is_a_fault_to_retry_and_the_next_try_works(look, leaves, kaggle, damage):
    kaggle.damage = damage
    with pytest.raises(TransientError, match="Could not download owner/leaves from Kaggle"):
        look("kaggle:owner/leaves")
    kaggle.damage = None
    assert labelled(look("kaggle:owner/leaves")) == labelled(look(leaves))


def test_offline_the_newest_cached_version_serves_and_says_so(look, leaves, kaggle, monkeypatch):
    for kaggle.version in (9, 10):
        look("kaggle:owner/leaves")
    monkeypatch.setitem(kaggle_env._env_to_endpoint, kaggle_env.KaggleEnv.PROD, f"http://127.0.0.1:{free_port()}")
    said = []
    with progress.listening(said.append):
        assert labelled(look("kaggle:owner/leaves")) == labelled(look("kaggle:owner/leaves/versions/9"))
    assert [event.text for event in said] == [
        "Could not download owner/leaves from Kaggle (ConnectionError), so the cached copy of version 10 is used."
    ]
    with pytest.raises(TransientError, match="Could not download owner/leaves/versions/11"):
        look("kaggle:owner/leaves/versions/11")
