"""Commands that work on pictures."""

import sys
from pathlib import Path
from typing import Annotated

from typer import Argument, Context, Option

from vendimia import progress
from vendimia.cli.display import showing_progress
from vendimia.cli.registry import Reference
from vendimia.errors import UserError

Gpu = Annotated[bool, Option("--gpu", help="Run the networks on a GPU. Confidences then differ a little.")]


def predict(
    context: Context,
    reference: Reference,
    paths: Annotated[list[str], Argument(metavar="PATH...")],
    details: Annotated[bool, Option("--details", help="Add the columns reason and version.")] = False,
    gpu: Gpu = False,
) -> None:
    """Print a CSV of file, label, confidence and status for pictures, or for folders of them."""
    from vendimia import storage
    from vendimia.listing import expand
    from vendimia.models.classifier import UNREADABLE, Prediction
    from vendimia.tables import write_csv
    from vendimia.workspace.store import open_model

    model, files = open_model(context.obj, reference, gpu=gpu), expand(paths)

    def row(file: str, prediction: Prediction) -> tuple[str, ...]:
        name, more = storage.printable(file), (prediction.reason, str(model.version)) if details else ()
        if prediction.status == UNREADABLE:
            progress.say(f"{name} is unreadable: {prediction.reason}.")
            return name, "", "", UNREADABLE, *more
        return name, prediction.label, f"{prediction.confidence:.4f}", prediction.status, *more

    with showing_progress():
        predictions = model.stream(files)
        if not sys.stdout.isatty():  # on a terminal the rows are the progress
            predictions = progress.track(predictions, "Predicting", len(files))
        rows = (row(*pair) for pair in zip(files, predictions, strict=True))
        write_csv(sys.stdout, ("file", "label", "confidence", "status", *("reason", "version") * details), rows)


def sort(
    context: Context,
    reference: Reference,
    source: Annotated[str, Argument(metavar="SRC", help="A folder or an s3:// prefix.")],
    destination: Annotated[str, Argument(metavar="DEST", help="Another one.")],
    move: Annotated[bool, Option("--move", help="Remove each file from SRC once it is filed.")] = False,
    dry_run: Annotated[bool, Option("--dry-run", help="Print the decisions and change nothing.")] = False,
    gpu: Gpu = False,
) -> None:
    """File a heap of pictures into a folder per class, plus _unsure/. Run it again to resume or update."""
    from vendimia import storage
    from vendimia.data.names import DECISIONS
    from vendimia.flows import launch
    from vendimia.models.classifier import UNREADABLE
    from vendimia.sorting.job import open_job
    from vendimia.sorting.journal import write_table

    with showing_progress():
        job = open_job(context.obj, reference, source, destination, gpu=gpu)
        if dry_run:
            write_table(sys.stdout, job.preview())
            return
        counts = launch.sort(job, move=move)
    for outcome, count in sorted(counts.items(), key=lambda item: item[0] == UNREADABLE):
        print(f"{count:>9,}  {outcome}")
    print(f"Every decision is in {storage.join(job.destination, DECISIONS)}")


def filter_(
    name: Annotated[str, Argument(help="Such as mean, gaussian, sobel-x or laplacian; or 'sheet' to compare all.")],
    source: Annotated[Path, Argument(metavar="IN", help="A picture or a folder.")],
    target: Annotated[Path, Argument(metavar="OUT")],
    size: Annotated[int, Option(help="A smoothing filter's window.")] = 3,
    sigma: Annotated[float | None, Option(help="For gaussian and gaussian-noise.")] = None,
    magnitude: Annotated[str, Option(help="For edges: euclidean, or absolute for |x|+|y|.")] = "euclidean",
    scale: Annotated[bool, Option("--scale", help="Stretch edges to 0-255.")] = False,
    amount: Annotated[float, Option(help="The share of pixels that salt-and-pepper changes.")] = 0.05,
    seed: Annotated[int, Option(help="For the noises.")] = 0,
) -> None:
    """Apply one of the grape study's filters, or make a contact sheet of them all."""
    from pydantic import ValidationError

    from vendimia.config.params import explain
    from vendimia.config.schema import Filter
    from vendimia.images import filtering

    is_sheet = name.lower() == "sheet"
    try:
        options = {"size": size, "sigma": sigma, "magnitude": magnitude, "scale": scale, "amount": amount, "seed": seed}
        spec = Filter.model_validate({"name": "mean" if is_sheet else name, **options})
    except ValidationError as error:
        raise UserError(explain(error)) from None
    with showing_progress():
        count = filtering.convert(source, target, filtering.contact_sheet if is_sheet else filtering.one_filter, spec)
    print(f"Wrote {count:,} picture{'s' * (count != 1)} to {target}")
