"""Commands for a model that is in use."""

from typing import Annotated

from typer import Context, Exit, Option

from vendimia.cli.display import print_json, showing_progress, until_interrupted
from vendimia.cli.pictures import Gpu


def serve(
    context: Context,
    name: str,
    host: Annotated[str, Option(help="Any but loopback needs the variable VENDIMIA_TOKEN.")] = "127.0.0.1",
    port: Annotated[int, Option(min=0, max=65535)] = 8000,
    collect: Annotated[
        bool, Option("--collect", help="Keep unsure pictures, and a random few, for labelling.")
    ] = False,
    poll: Annotated[float, Option(min=1, help="Seconds between looks at the Git remote.")] = 15,
    gpu: Gpu = False,
    allow_origin: Annotated[
        list[str] | None, Option(metavar="URL", help="Another site whose pages may ask, or a proxy's. Repeatable.")
    ] = None,
    prefix: Annotated[str, Option(metavar="PATH", help="The path that a proxy leaves in front of each request.")] = "",
    keep_alive: Annotated[
        int, Option(min=1, help="Seconds that a connection may idle. Keep it above a load balancer's.")
    ] = 65,
    drain: Annotated[
        int | None, Option(min=0, help="Seconds to go on accepting after SIGTERM: 5, or 0 on loopback.")
    ] = None,
) -> None:
    """Answer over HTTP with the champion, and follow its promotions and rollbacks, until interrupted."""
    from vendimia.web import serve as server

    network = server.Network(
        host=host,
        port=port,
        origins=allow_origin or (),
        prefix=prefix,
        keep_alive_seconds=keep_alive,
        drain_seconds=drain,
    )
    with until_interrupted(), showing_progress():
        server.serve(context.obj, name, network, collect=collect, fetch_seconds=poll, gpu=gpu)


def status(context: Context, as_json: Annotated[bool, Option("--json", help="For a monitor.")] = False) -> None:
    """Show each data set's champion, last run, schedule and drift. Exits with 1 if there is a problem."""
    from vendimia.config.params import peek
    from vendimia.watching import runs
    from vendimia.watching.status import status_of

    if not (names := runs.dataset_names(context.obj)):
        peek(context.obj.params)
    found = {name: status_of(context.obj, name) for name in names}
    is_well = not any(each.problems for each in found.values())
    if as_json:
        print_json({"ok": is_well, "datasets": found})
    else:
        for name, each in found.items():
            print(f"{name}: {'needs attention' if each.problems else 'ok'}", *each.lines(), sep="\n")
    raise Exit(0 if is_well else 1)
