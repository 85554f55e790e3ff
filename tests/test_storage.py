import hashlib
import os
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from tests import bench, servers
from vendimia import storage
from vendimia.errors import TransientError, UserError

NAMES = ["a.jpg", "*.jpg", "?.jpg", "[a].jpg", "a::b.jpg", "a#b", "a%20b", "a b+ñ ", "a.jpg?versionId=1", "d/s3:/e"]


@pytest.fixture(params=["local", "s3", "memory"])
def folder(request, tmp_path):
    if request.param == "s3":
        return request.getfixturevalue("bucket")
    return str(tmp_path / "store") if request.param == "local" else f"memory://{tmp_path.name}"


def contents(folder):
    return {entry.name: storage.read(f"{folder}/{entry.name}") for entry in storage.listing(folder)}


def test_names_are_literal(folder, tmp_path):
    names = [name for name in NAMES if "::" not in name or not folder.startswith("memory:")]  # which misfiles them
    for name in names:
        storage.write(f"{folder}/[in]/{name}", name.encode())
    for name in names:
        storage.copy(f"{folder}/[in]/{name}", f"{tmp_path}/here/{name}")
        storage.copy(f"{tmp_path}/here/{name}", f"{folder}/up/{name}")
        storage.move(f"{folder}/up/{name}", f"{folder}/out/{name}")
    assert contents(f"{folder}/out") == {name: name.encode() for name in names}
    assert contents(f"{folder}/up") == {}
    for name in names[1:]:
        storage.delete(f"{folder}/[in]/{name}")
    assert list(contents(f"{folder}/[in]")) == ["a.jpg"]


def test_a_local_name_need_not_be_utf_8(folder, tmp_path):
    storage.write(source := str(tmp_path / os.fsdecode(b"\xff.jpg")), b"x")
    storage.copy(source, f"{folder}/a")
    storage.copy(f"{folder}/a", f"{source}.copy")
    assert storage.read(f"{source}.copy") == b"x"


def test_reading_with_a_limit(folder):
    for data in (b"", b"ab", b"abcdef"):
        storage.write(f"{folder}/a", data)
        assert storage.read(f"{folder}/a", 3) == data[:3]


def test_a_missing_file(folder, tmp_path):
    missing = f"{folder}/missing"
    assert not storage.exists(missing)
    storage.delete(missing)
    with pytest.raises(FileNotFoundError) as raised:
        storage.read(missing)
    assert raised.value.filename == missing
    for source in (missing, str(tmp_path / "missing")):
        for target in (f"{folder}/copy", str(tmp_path / "copy")):
            with pytest.raises(FileNotFoundError):
                storage.copy(source, target)
            assert not storage.exists(target)


def test_a_stamp_follows_the_content(folder):
    stamps = []
    for data in (b"a", b"bb"):
        storage.write(f"{folder}/a", data)
        stamps += [(storage.stamp(f"{folder}/a"), storage.listing(folder)) for _ in range(2)]
    assert stamps[0] == stamps[1] != stamps[2] == stamps[3]


def test_copying_between_stores(bucket, tmp_path):
    storage.write(f"{bucket}/a", b"x")
    storage.copy(f"{bucket}/a", f"memory://{tmp_path.name}/a")
    storage.copy(f"memory://{tmp_path.name}/a", f"{bucket}/b")
    assert contents(bucket) == {"a": b"x", "b": b"x"}


def test_s3_as_other_programs_leave_it(bucket):
    assert storage.listing(f"{bucket}/p") == []
    for key in ("p", "p/", "p/empty/", "p/a", "p/a/b", "p/.git/c", "p2/d"):
        body = b"" if key.endswith("/") else b"x"
        storage.aws_client("s3").put_object(Bucket=bucket.removeprefix("s3://"), Key=key, Body=body)
    etag = hashlib.md5(b"x").hexdigest()
    assert storage.listing(f"{bucket}/p") == [storage.Listed("a", 1, etag), storage.Listed("a/b", 1, etag)]
    assert (storage.stamp(f"{bucket}/p/a"), storage.read(f"{bucket}/p/a")) == (etag, b"x")
    assert not storage.exists(f"{bucket}/p2")
    assert storage.listing(f"{bucket}/p2/d") == []


def test_a_missing_bucket_is_not_created(bucket, tmp_path):
    storage.write(str(tmp_path / "a"), b"x")
    for call in (
        lambda url: storage.write(url, b"x"),
        lambda url: storage.copy(str(tmp_path / "a"), url),
        storage.read,
    ):
        with pytest.raises(UserError, match="NoSuchBucket"):
            call(f"{bucket}-missing/a")


@pytest.fixture
def failing_s3(monkeypatch):
    """Answers with the status that the bucket is named after. A 200 is cut short."""

    class Failing(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(int(self.path[1:4]))
            self.send_header("Content-Length", "10" if self.path[1:4] == "200" else "0")
            self.end_headers()

    with ThreadingHTTPServer(("127.0.0.1", 0), Failing) as server:
        threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
        monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setenv("AWS_MAX_ATTEMPTS", "1")
        servers.forget_aws_clients()
        yield
        server.shutdown()
    servers.forget_aws_clients()


@pytest.mark.parametrize(("status", "kind"), [(403, UserError), (503, TransientError), (200, TransientError)])
def test_errors_of_s3(failing_s3, tmp_path, status, kind):
    for call in (storage.read, storage.listing, lambda url: storage.copy(url, str(tmp_path / "a"))):
        with pytest.raises(kind, match=f"s3://{status}/a"):
            call(f"s3://{status}/a")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("name", "value", "kind", "message"),
    [
        ("AWS_ENDPOINT_URL", "http://127.0.0.1:9", TransientError, "Could not reach"),
        ("AWS_ACCESS_KEY_ID", "", UserError, "AWS is not set up"),
    ],
)
def test_s3_is_out_of_reach_or_not_set_up(failing_s3, monkeypatch, name, value, kind, message):
    for file in ("AWS_SHARED_CREDENTIALS_FILE", "AWS_CONFIG_FILE", "BOTO_CONFIG"):
        monkeypatch.setenv(file, os.devnull)
    monkeypatch.setenv(name, value)
    with pytest.raises(kind, match=message):
        storage.exists("s3://bucket/a")


def test_a_process_loads_s3_only_for_a_url_and_ends_quietly(bucket, tmp_path):
    script = f"""
import sys
from vendimia import parallel, storage
storage.write("{tmp_path}/a", b"x")
assert storage.listing("{tmp_path}") and not {{"fsspec", "botocore"}} & set(sys.modules)
list(parallel.ordered_map(lambda n: storage.copy("{tmp_path}/a", f"{bucket}/{{n}}"), range(16), threads=8))
"""
    assert bench.command(sys.executable, "-W", "always::ResourceWarning", "-c", script).stderr == ""
    assert len(storage.listing(bucket)) == 16
