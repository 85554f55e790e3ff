"""From the source to the examples that training reads."""

from vendimia import progress
from vendimia.config.schema import Balance, Dataset
from vendimia.data import balance, spark
from vendimia.data.groups import describe_ignored
from vendimia.data.ingest import ingest as copy_originals
from vendimia.data.ledger import read_ledger, write_ledger
from vendimia.data.links import Link
from vendimia.data.manifest import describe_levels, summarise, summarise_heap
from vendimia.data.names import named_classes
from vendimia.data.prepare import prepare as write_shards
from vendimia.data.records import HEAP, OK, TRAIN, SourceFile
from vendimia.data.scan import check_classes, check_not_shrunk, scan
from vendimia.data.shards import Pictures, read_fingerprints
from vendimia.data.split import check_splits, describe_moves, place
from vendimia.errors import UserError
from vendimia.files import read_json
from vendimia.listing import visible
from vendimia.stages import Context
from vendimia.tables import read_rows, write_rows


def ingest(context: Context) -> None:
    found = scan(context.workspace, context.name, context.dataset)
    accepted = read_json(context.workspace.inputs)["sources"][context.name].get("pictures", 0)
    check_not_shrunk(context.name, accepted, int(found.summary["pictures"]))
    copy_originals(found, context.paths.originals, context.paths.files)


def prepare(context: Context) -> None:
    write_shards(context.paths.originals, context.paths.shards, context.site)


def split(context: Context) -> None:
    paths, dataset = context.paths, context.dataset
    ledger, names = read_ledger(paths.ledger), named_classes(dataset) if dataset.is_few_shot else None
    files, prints = read_rows(paths.files, SourceFile), read_fingerprints(visible(paths.shards, "*.parquet"))
    links = read_rows(paths.links, Link)
    rows, entries = place(files, prints, links, ledger, dataset.split, context.params.seed, names)
    _check_usable(rows, dataset)
    write_ledger(paths.ledger, ledger + entries)
    write_rows(paths.placed, rows)
    levels = describe_levels(rows, Pictures.at(paths.shards))
    for sentence in (*levels, *describe_moves(ledger, entries), *describe_ignored(links, rows)):
        progress.say(f"{context.name}: {sentence}")


def _check_usable(rows: list[SourceFile], dataset: Dataset) -> None:
    if dataset.is_few_shot:
        if not any(row.split == HEAP or (row.status, row.split) == (OK, TRAIN) for row in rows):
            raise UserError(f"The source {dataset.source} has no picture that can be read and is not held out.")
        return
    try:
        check_splits(rows)
    except UserError:
        if not dataset.classes:
            raise
        raise UserError(
            "Too few labels were drawn at random to hold some out: go back with --set few_shot=true."
        ) from None
    check_classes(rows)


def oversample(context: Context) -> None:
    """A few-shot data set's labels were picked by the queue, so their numbers say nothing about its classes' sizes."""
    manifest, is_few_shot = read_rows(context.paths.placed, SourceFile), context.dataset.is_few_shot
    balance.oversample(manifest, Balance(oversample=False) if is_few_shot else context.dataset.balance, spark.running())
    write_rows(context.paths.manifest, manifest)
    write_rows(context.paths.examples, balance.examples_of(manifest))
    for sentence in (summarise_heap if is_few_shot else summarise)(manifest):
        progress.say(f"{context.name}: {sentence}")
