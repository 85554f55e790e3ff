"""DVC, through its Python API: what is stale, and recording and moving what is not."""

import logging
import re
from collections.abc import Iterator, Sequence
from configparser import ConfigParser
from contextlib import chdir, closing, contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from vendimia.caching import cache_path
from vendimia.errors import TransientError, UserError, causes, describe, is_disk_full
from vendimia.files import digest
from vendimia.layout import Workspace
from vendimia.parallel import chunks
from vendimia.workspace import ownership
from vendimia.workspace.git import Git, GitError
from vendimia.workspace.guard import one_writer, writing
from vendimia.workspace.objects import object_name

_SECRET = re.compile(
    r"^\s*\w*(secret|password|token|access_key|account_key|connection_string)\w*\s*=|://[^/\s]+:[^/\s]+@", re.M
)


@contextmanager
def _repo(workspace: Workspace, config: dict[str, Any] | None = None) -> Iterator[Any]:
    from dvc.repo import Repo

    _check_not_ignored(workspace)
    # DVC reads stage names as relative to the current folder. Everything else here uses absolute paths.
    with (
        _dvc_errors(),
        one_writer,
        chdir(workspace.root),
        Repo(str(workspace.root), config=config, _wait_for_lock=True) as repo,
    ):
        yield repo


def _check_not_ignored(workspace: Workspace) -> None:
    """DVC refuses a pipeline that Git ignores, without naming the rule, and passes over such a pointer in silence."""
    pointers = (f"{workspace.relative(batch)}.dvc" for batch in workspace.root.glob("feedback/*/[0-9]*T*/"))
    paths = "\0".join(["dvc.yaml", "dvc.lock", *pointers])
    with suppress(GitError):  # which is also its answer where no rule matches
        fields = Git(workspace.root).run("check-ignore", "--no-index", "--verbose", "-z", "--stdin", stdin=paths)
        for source, line, rule, path in chunks(fields.split("\0")[:-1], 4):
            if not rule.startswith("!"):
                raise UserError(
                    f"DVC cannot use {path}, as the rule '{rule}' in {source}, line {line} makes Git ignore it. "
                    f"Remove that rule, or add the line '!{rule}' to the workspace's .gitignore."
                )


@contextmanager
def _own_plan(repo: Any) -> Iterator[None]:
    """DVC stores what a push or fetch has to transfer as it goes, and the next would take half a list for the whole."""
    from dvc_data.index import DataIndex

    with TemporaryDirectory(prefix="vendimia-") as scratch, closing(DataIndex.open(f"{scratch}/index.db")) as index:
        repo._data_index = index
        try:
            yield
        finally:
            repo._data_index = None


@contextmanager
def _dvc_errors() -> Iterator[None]:
    from dvc.exceptions import DvcException
    from dvc.lock import LockError

    for library in ("dvc", "dvc_data", "dvc_objects"):  # which also hides their progress bars
        logging.getLogger(library).setLevel(logging.CRITICAL)
    try:
        yield
    except LockError:
        raise TransientError("Another DVC command is using this workspace: wait for it to end.") from None
    except DvcException as error:
        raise UserError(f"DVC stopped: {' '.join(str(error).split())[:400]}") from error


def stale(workspace: Workspace, stages: Sequence[str] | None = None) -> dict[str, list[Any]]:
    """The stages whose own inputs or outputs changed, with why. Those downstream show only later."""
    with _repo(workspace) as repo:
        return dict(repo.status(stages and list(stages)))


def record(workspace: Workspace, stage: str) -> None:
    """Note a stage's outputs as the result of its present inputs. Only for a stage that just succeeded."""
    with writing(workspace, lock_file=True), _repo(workspace) as repo:
        repo.commit(stage, force=True, relink=False)


def recall(workspace: Workspace, stage: str) -> bool:
    """Restore a stage's outputs from an earlier run with the same inputs, if DVC remembers one."""
    from dvc.exceptions import DvcException

    with writing(workspace), _repo(workspace) as repo, repo.lock, suppress(DvcException):
        repo.stage_cache.restore(repo.stage.get_target(stage))
        return True
    return False


def track(workspace: Workspace, folder: Path) -> None:
    with writing(workspace), _repo(workspace) as repo:
        repo.add([str(folder)], relink=False)


def restore(workspace: Workspace, stages: Sequence[str]) -> None:
    """Bring back recorded outputs from the cache or the remote. What neither has is left to be rebuilt."""
    from dvc.exceptions import CheckoutError

    with writing(workspace), _repo(workspace) as repo, _own_plan(repo):
        if repo.config["core"].get("remote"):
            with _reaching(repo.config, "fetch from"):
                repo.fetch(list(stages))
        with suppress(CheckoutError):
            repo.checkout(list(stages), force=True, allow_missing=True)


def has_remote(workspace: Workspace) -> bool:
    """Without importing DVC."""
    config = (workspace.root / ".dvc/config", workspace.root / ".dvc/config.local")
    return any(re.search(rb"(?m)^\s*remote\s*=", path.read_bytes()) for path in config if path.exists())


def remote(workspace: Workspace) -> str | None:
    """A name for the default remote's address, if there is one."""
    if not has_remote(workspace):
        return None
    name = (config := _config(workspace))["core"].get("remote")
    return digest(config["remote"].get(name, {}).get("url")) if name else None


def config_has_secret(workspace: Workspace) -> bool:
    return bool(_SECRET.search((workspace.root / ".dvc/config").read_text(encoding="utf-8")))


def push(workspace: Workspace, commits: Sequence[str] = ()) -> None:
    """Upload what the workspace needs now, and what these commits do."""
    # Or DVC would take the remote from each commit's own settings, and skip those from before there was one.
    name = (config := _config(workspace))["core"]["remote"]
    today = {"core": {"remote": name}, "remote": {name: dict(config["remote"].get(name, {}))}}
    with _repo(workspace, today) as repo, _own_plan(repo), _reaching(repo.config, "push to"):
        ownership.claim(workspace, Path(repo.cache.local_cache_dir), *filesystem(workspace))
        repo.push(revs=list(commits) or None)


def caches(workspace: Workspace) -> dict[str, Path]:
    """The folders on this machine that keep the workspace's objects, by a title."""
    usual = Path(_config(workspace)["cache"].get("dir", usual_cache(workspace)))
    return {"the DVC cache": usual, "the cache of fetched files": workspace.cache / "fetched"}


def protect(path: Path) -> None:
    """Make an object read-only, so that DVC does not hash it again. Not every disk or owner allows that."""
    with suppress(OSError):
        path.chmod(0o444)


def check_remote(workspace: Workspace) -> str:
    """The default remote's address, once it has answered."""
    with _repo(workspace) as repo, _reaching(repo.config, "reach"):
        store = repo.cloud.get_remote_odb()
        with suppress(FileNotFoundError):
            store.fs.ls(store.path)
        return str(store.fs.unstrip_protocol(store.path))


def is_cached(workspace: Workspace, md5: str) -> bool:
    return _cache_path(workspace, md5).exists()


def usual_cache(workspace: Workspace) -> Path:
    """By the workspace's own settings, without importing DVC."""
    own = ConfigParser(interpolation=None, strict=False)
    own.read([workspace.root / ".dvc/config", workspace.root / ".dvc/config.local"], encoding="utf-8")
    return workspace.root / ".dvc" / own.get("cache", "dir", fallback="cache")


def _cache_path(workspace: Workspace, md5: str) -> Path:
    """In DVC's cache or, where that is read-only, in Vendimia's."""
    usual, name = usual_cache(workspace), object_name(md5)
    for folder in (usual, workspace.cache / "fetched"):
        if (folder / name).exists():  # which saves importing DVC
            return folder / name
    return cache_path(name, Path(_config(workspace)["cache"].get("dir", usual)), workspace.cache / "fetched")


def _config(workspace: Workspace) -> Any:
    """Not through a Repo, which writes to the workspace as it opens."""
    from dvc.config import Config

    with _dvc_errors():
        return Config(str(workspace.root / ".dvc"))


def remotes(workspace: Workspace) -> list[str]:
    return list(_config(workspace)["remote"])


def filesystem(workspace: Workspace, url: str = "", *, name: str = "") -> tuple[Any, str]:
    """The file system and the folder of a URL, of a named remote, or else of the default one."""
    from dvc.fs import get_cloud_fs

    config = {} if url else _config(workspace)
    kind, settings, folder = get_cloud_fs(config, **{"url": url} if url else {"name": name or config["core"]["remote"]})
    return kind(**settings), folder


def cached(workspace: Workspace, md5: str) -> Path:
    """A file of any version by its DVC hash, fetched from the remote if the cache lacks it."""
    if (path := _cache_path(workspace, md5)).exists():
        return path
    from dvc.fs import localfs
    from dvc_data.hashfile.db import get_odb

    config = _config(workspace)
    if not config["core"].get("remote"):
        raise UserError("it is not in this clone, and no DVC remote is set to fetch it from.")
    with _reaching(config, "fetch from"):
        source, folder = filesystem(workspace)
        cache = get_odb(localfs, str(path.parents[1]), **config["cache"])
        cache.add(source.join(folder, object_name(md5)), source, md5)
    return path


@contextmanager
def _reaching(config: Any, action: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if is_disk_full(error):
            raise
        name = config["core"]["remote"]
        url = re.sub(r"://[^/@]+@", "://", config["remote"].get(name, {}).get("url", ""))
        chain = causes(error)
        cause = next((each for each in chain if type(each).__module__.startswith("botocore")), chain[0])
        refused = any(isinstance(each, PermissionError) or "Credentials" in type(each).__name__ for each in chain)
        message = f"Could not {action} the DVC remote '{name}' at {url} ({describe(cause)})."
        raise (UserError if refused else TransientError)(message) from None
