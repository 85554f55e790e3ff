"""A Prefect server on loopback that ends with its parent. It keeps its history in the workspace."""

import io
import os
import re
import runpy
import sqlite3
import sys
import time
import urllib.request
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager, redirect_stdout, suppress
from importlib.metadata import version
from pathlib import Path

from vendimia import processes
from vendimia.errors import TransientError, UserError
from vendimia.files import atomic, remove, write_text
from vendimia.layout import Workspace

STARTUP_SECONDS = 300
_SETTINGS_FILES = (".env", "prefect.toml", "pyproject.toml")  # which Prefect looks for in the current folder
_NAMES_A_SERVER = re.compile(rb"PREFECT_API_URL|api\.url|\[(tool\.prefect\.)?api\]")


def is_up(api: str) -> bool:
    try:
        # Never through a proxy: this is loopback.
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(f"{api}/health", timeout=2):
            return True
    except OSError:
        return False


def is_known(workspace: Workspace) -> bool:
    """Whether `connection` may find a server, told without importing Prefect."""
    home = Path(os.environ.get("PREFECT_HOME") or "~/.prefect").expanduser()
    files = (Path(os.environ.get("PREFECT_PROFILES_PATH") or home / "profiles.toml"), *map(Path, _SETTINGS_FILES))
    in_files = any(path.is_file() and _NAMES_A_SERVER.search(path.read_bytes()) for path in files)
    return bool(os.environ.get("PREFECT_API_URL") or in_files or _advertised(workspace))


def _advertised(workspace: Workspace) -> str | None:
    """The server of a running `vendimia schedule`."""
    path = workspace.state / "prefect" / "url"
    return api if path.exists() and is_up(api := path.read_text()) else None


@contextmanager
def connection(workspace: Workspace, *, port: int | None = None) -> Iterator[Callable[[], str]]:
    """Find or start a server, and yield a function that waits for it and points Prefect at it.

    PREFECT_API_URL comes first, then the server of a running `vendimia schedule`. Asking for a `port`
    also turns on the scheduler and the UI.
    """
    from prefect.settings import PREFECT_API_URL, temporary_settings

    folder, log = workspace.state / "prefect", workspace.log("prefect")
    advertised = folder / "url"
    with ExitStack() as stack:
        api, child = PREFECT_API_URL.value() or _advertised(workspace), None
        if not api:
            api = f"http://127.0.0.1:{(chosen := _available(port))}/api"
            child = processes.start(__name__, str(folder), str(chosen), log=log, env=_settings(folder, api, port))
            stack.callback(processes.stop, child)
            os.environ["NO_PROXY"] = os.environ["no_proxy"] = ",".join(
                filter(None, [os.environ.get("no_proxy") or os.environ.get("NO_PROXY"), "127.0.0.1"])
            )

        def connect() -> str:
            deadline = time.monotonic() + STARTUP_SECONDS
            while child and not is_up(api):
                if child.poll() is not None or time.monotonic() > deadline:
                    last = log.read_text(errors="replace").strip().rpartition("\n")[2]
                    raise TransientError(f"Prefect's server did not start: {last} (see .vendimia/logs/prefect.log).")
                time.sleep(0.1)
            if child and port:
                write_text(advertised, api)
                stack.callback(remove, advertised)
            stack.enter_context(temporary_settings({PREFECT_API_URL: api}))
            stack.callback(_drain)
            return str(api)

        yield connect


def _available(port: int | None) -> int:
    try:
        return processes.free_port(port or 0)
    except (OSError, OverflowError):
        raise UserError(f"Port {port} is not free: choose another with --port, or set PREFECT_API_URL.") from None


def _settings(folder: Path, api: str, port: int | None) -> dict[str, str]:
    settings = {
        "PREFECT_SERVER_DATABASE_CONNECTION_URL": f"sqlite+aiosqlite:///{folder / 'prefect.db'}",
        "PREFECT_SERVER_MEMOIZE_BLOCK_AUTO_REGISTRATION": "false",
        "PREFECT_SERVER_DATABASE_MIGRATE_ON_START": "false",
    }
    if port:
        return settings | {"PREFECT_SERVER_UI_API_URL": api, "PREFECT_SERVER_UI_STATIC_DIRECTORY": str(folder / "ui")}
    return settings | {
        "PREFECT_SERVER_SERVICES_SCHEDULER_ENABLED": "false",
        "PREFECT_SERVER_SERVICES_LATE_RUNS_ENABLED": "false",
        "PREFECT_SERVER_UI_ENABLED": "false",
        "PREFECT_SERVER_REGISTER_BLOCKS_ON_START": "false",
    }


def _drain() -> None:
    """Flush Prefect's queued logs and events while the server is still up. No public call does this."""
    from prefect.events.worker import EventsWorker
    from prefect.logging.handlers import APILogWorker

    APILogWorker.drain_all(timeout=10)
    EventsWorker.drain_all(timeout=10)


def _migrate(folder: Path) -> None:
    """Building the database takes longer than starting the server, so an empty one is kept per user."""
    database, ready = folder / "prefect.db", folder / "migrated"
    template = Path.home() / ".cache" / "vendimia" / f"prefect-{version('prefect')}.db"
    if ready.exists() and database.exists() and ready.read_text() == version("prefect"):
        return
    is_new = not ready.exists() or not database.exists()
    if is_new:  # or half built, by a run that was killed
        remove(folder)
        folder.mkdir(parents=True)
    if is_new and template.exists():
        database.write_bytes(template.read_bytes())
    else:
        _prefect_cli("server", "database", "upgrade", "--yes")
    if is_new and not template.exists():
        with suppress(OSError), atomic(template) as draft, closing(sqlite3.connect(database)) as source:
            source.execute("VACUUM INTO ?", [str(draft)])
    write_text(ready, version("prefect"))


def _prefect_cli(*args: str) -> None:
    """Run a `prefect` command in this process, so that the server's modules are imported only once."""
    sys.argv = ["prefect", "--no-prompt", *args]
    try:
        with redirect_stdout(said := io.StringIO()):  # its banners would follow the cause of a failure in the log
            runpy.run_module("prefect", run_name="__main__")
    except SystemExit as stop:
        if stop.code:
            print(said.getvalue().strip().rpartition("\n")[2], file=sys.stderr)
            raise


def _serve(folder: str, port: str) -> None:
    processes.die_with_parent()
    _migrate(Path(folder))
    _prefect_cli("server", "start", "--host", "127.0.0.1", "--port", port, "--log-level", "ERROR")


if __name__ == "__main__":
    _serve(*sys.argv[1:])
