"""Serve the retrain flow on a cron schedule."""

import zoneinfo

from prefect.client.schemas.objects import ConcurrencyLimitConfig
from prefect.schedules import Cron
from prefect.types.entrypoint import EntrypointType
from tzlocal import get_localzone_name

from vendimia import progress
from vendimia.config.params import known_dataset, load_params
from vendimia.errors import UserError
from vendimia.files import digest
from vendimia.flows import server
from vendimia.flows.retrain import retrain
from vendimia.layout import Workspace


def serve(workspace: Workspace, cron: str, timezone: str | None, port: int, name: str | None) -> None:
    datasets = load_params(workspace.params).datasets
    if name:
        known_dataset(datasets, name)
    timezone = timezone or get_localzone_name() or "UTC"
    if timezone not in zoneinfo.available_timezones():
        raise UserError(f"'{timezone}' is not a time zone such as Europe/Madrid.")
    try:
        schedule = Cron(cron, timezone=timezone)
    except ValueError:
        raise UserError(f"'{cron}' is not a cron expression such as '0 2 * * *'.") from None
    with server.connection(workspace, port=port) as connect:
        address = connect().removesuffix("/api")
        progress.say(f"Retraining on '{cron}' ({timezone}), with Prefect at {address}. Ctrl-C stops it.")
        retrain.serve(
            name=f"{name or 'all'}-{digest(str(workspace.root))[:6]}",
            schedule=schedule,
            parameters={"workspace": str(workspace.root), "name": name},
            global_limit=ConcurrencyLimitConfig(limit=1, collision_strategy="CANCEL_NEW"),
            entrypoint_type=EntrypointType.MODULE_PATH,
            print_starting_message=False,
        )
