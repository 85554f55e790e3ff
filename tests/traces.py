"""Search every file for what is left of a picture, and for the others, without the product's own search."""

import hashlib
import io
import sqlite3
import zipfile
from contextlib import closing
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq

import vendimia
from tests import bench
from vendimia import storage
from vendimia.layout import Workspace
from vendimia.report.diff import diff
from vendimia.workspace import store
from vendimia.workspace.registry import Registry

PIECE = 64


def pieces(data, others=b""):
    """Runs of bytes from all over the data that no other picture has, so that a part of it is found too."""
    starts = np.linspace(len(data) // 3, len(data) - PIECE - 16, 6).astype(int) if len(data) > 2 * PIECE else ()
    runs = (bytes(data[start : start + PIECE]) for start in starts)
    return [piece for piece in runs if len(set(piece)) > 12 and piece not in others]


def of(workspace, file):
    """Pieces of the file, its stored pixels, thumbnail and keypoints, and its vectors as cached and as a model's."""
    content = hashlib.sha256(data := Path(file).read_bytes()).hexdigest()
    forms = [(content, "original", data)]
    for pack in map(zipfile.ZipFile, workspace.root.glob("data/*/originals/*.zip")):
        forms += [(entry, "original", pack.read(entry)) for entry in pack.namelist()]
    for shard in workspace.root.glob("data/*/shards/*.parquet"):
        rows = pq.read_table(shard).to_pylist()
        forms += [(row["hash"], key, row[key]) for row in rows for key in ("image", "thumbnail", "keypoints")]
    for path in workspace.cache.glob("features/*.sqlite"):
        with closing(sqlite3.connect(path)) as database:
            for key, blob in database.execute("SELECT key, value FROM arrays"):
                vector = np.load(io.BytesIO(blob))
                forms += [(key[:64], "features", vector.tobytes()), (key[:64], "centre", vector.astype("f2").tobytes())]
    others = b"".join(data for picture, _, data in forms if picture != content)
    found = [(form, piece) for picture, form, data in forms if picture == content for piece in pieces(data, others)]
    assert {form for form, _ in found} >= {"original", "features", "centre"}
    return list(dict.fromkeys(piece for _, piece in found))


def contents(*folders):
    for folder in map(str, folders):
        if storage.is_url(folder):
            files = [storage.join(folder, entry.name) for entry in storage.walk(folder)]
        else:
            files = [str(path) for path in Path(folder).rglob("*") if path.is_file()]
        yield from ((file, storage.read(file)) for file in files)


def holders(needles, *folders):
    return [file for file, data in contents(*folders) if any(needle in data for needle in needles)]


def check_versions(workspace, gone, field, name="leaves", *, export_to=None):
    """Every version has each original of its manifest but those `gone`, and can be used. Returns how many it read."""
    gone = set(gone)
    paths, count, versions = workspace.dataset(name), 0, Registry(workspace, name).versions
    for version in versions:
        manifest = pq.read_table(store.versioned(workspace, name, version, paths.manifest)).to_pylist()
        packs = map(zipfile.ZipFile, store.versioned_folder(workspace, name, version, paths.originals).values())
        kept = {hashlib.sha256(pack.read(entry)).hexdigest() for pack in packs for entry in pack.namelist()}
        assert kept == {row["hash"] for row in manifest} - {"", *gone}, version.version
        count += len(kept)
        reference = f"{name}@{version.version}"
        assert vendimia.evaluate(reference, field, workspace.root).scores.accuracy > 0.4
        assert diff(workspace, name, versions[-1].version, version.version).compared
        if export_to:
            from vendimia.models.export import export

            export(vendimia.load(reference, workspace.root), export_to)
    return count


def share(workspace, remote):
    """Give it a Git remote and a DVC remote."""
    bench.command("git", "init", "--bare", "--initial-branch=main", origin := workspace.root.with_name("origin"))
    bench.git(workspace, "remote", "add", "origin", origin)
    with (workspace.root / ".dvc/config").open("a") as config:
        config.write(f"    remote = store\n['remote \"store\"']\n    url = {remote}\n")
    bench.git(workspace, "commit", "-m", "Add a remote", ".dvc/config")


def clone(workspace, title):
    bench.command("git", "clone", workspace.root.with_name("origin"), folder := workspace.root.with_name(title))
    return Workspace.at(folder)
