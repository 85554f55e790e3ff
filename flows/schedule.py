"""Serve the retrain flow on a cron schedule."""

import getpass
import json
import os
import sys
import zoneinfo

from croniter import croniter
from prefect.client.schemas.objects import ConcurrencyLimitConfig
from prefect.schedules import Cron, Schedule
from prefect.types.entrypoint import EntrypointType
from tzlocal import get_localzone_name

from vendimia import progress
from vendimia.config.params import known_dataset, load_params
from vendimia.errors import UserError
from vendimia.files import digest
from vendimia.flows import server
from vendimia.flows.retrain import retrain
from vendimia.layout import Workspace
from vendimia.watching import runs

_UNIT = """\
[Unit]
Description=Vendimia's scheduled retraining
Wants=network-online.target
After=network-online.target

[Service]
User={user}
ExecStart={command}
{environment}
# Put credentials, such as AWS's, in this file.
EnvironmentFile=-/etc/vendimia.env
Restart=always
RestartSec=30

[Install]
WantedBy=multi-user.target
"""
_VARIABLES = ("PATH", "JAVA_HOME", "VENDIMIA_CACHE", "HF_HOME", "PREFECT_API_URL")


def systemd_unit(workspace: Workspace, cron: str, timezone: str | None, port: int, name: str | None) -> str:
    def quoted(text: str) -> str:
        return json.dumps(text, ensure_ascii=False).replace("%", "%%")

    schedule = _checked(workspace, cron, timezone, name)
    words = [sys.executable, "-P", "-m", "vendimia", "-C", str(workspace.root), "schedule", "--cron", cron]
    words += ["--timezone", str(schedule.timezone), "--port", str(port), *(["--name", name] if name else [])]
    variables = {"LC_ALL": "C.UTF-8"} | {
        key: os.environ[key] for key in _VARIABLES if "@" not in os.environ.get(key, "@")
    }
    return _UNIT.format(
        user=getpass.getuser(),
        command=" ".join(map(quoted, words)).replace("$", "$$"),
        environment="\n".join(f"Environment={quoted(f'{key}={value}')}" for key, value in variables.items()),
    )


def _checked(workspace: Workspace, cron: str, timezone: str | None, name: str | None) -> Schedule:
    datasets = load_params(workspace.params).datasets
    if name:
        known_dataset(datasets, name)
    timezone = timezone or get_localzone_name() or "UTC"
    if timezone not in zoneinfo.available_timezones():
        raise UserError(f"'{timezone}' is not a time zone such as Europe/Madrid.")
    try:
        croniter(cron).get_next()  # Prefect takes a date that never comes, such as 30 February
        return Cron(cron, timezone=timezone)
    except ValueError:
        raise UserError(f"'{cron}' is not a cron expression such as '0 2 * * *'.") from None


def serve(workspace: Workspace, cron: str, timezone: str | None, port: int, name: str | None) -> None:
    schedule = _checked(workspace, cron, timezone, name)
    timezone = str(schedule.timezone)
    with server.connection(workspace, port=port) as connect:
        address = connect().removesuffix("/api")
        runs.note_schedule(workspace, name, cron, timezone)
        progress.say(f"Retraining on '{cron}' ({timezone}), with Prefect at {address}. Ctrl-C stops it.")
        retrain.serve(
            name=f"{name or 'all'}-{digest(str(workspace.root))[:6]}",
            schedule=schedule,
            parameters={"workspace": str(workspace.root), "name": name},
            global_limit=ConcurrencyLimitConfig(limit=1, collision_strategy="CANCEL_NEW"),
            entrypoint_type=EntrypointType.MODULE_PATH,
            print_starting_message=False,
        )
