"""From the source to the examples that training reads."""

from vendimia import progress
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
from vendimia.data.split import check_splits, describe_moves, place, place_heap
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
    paths = context.paths
    ledger = read_ledger(paths.ledger)
    files, prints = read_rows(paths.files, SourceFile), read_fingerprints(visible(paths.shards, "*.parquet"))
    links = read_rows(paths.links, Link)
    rows, entries = place(files, prints, links, ledger, context.dataset.split, context.params.seed)
    try:
        check_splits(rows)
    except UserError:
        if not context.dataset.classes:
            raise
        raise UserError(
            "Too few labels were drawn at random to hold some out: go back with --set few_shot=true."
        ) from None
    check_classes(rows)
    write_ledger(paths.ledger, ledger + entries)
    write_rows(paths.placed, rows)
    levels = describe_levels(rows, Pictures.at(paths.shards))
    for sentence in (*levels, *describe_moves(ledger, entries), *describe_ignored(links, rows)):
        progress.say(f"{context.name}: {sentence}")


def split_heap(context: Context) -> None:
    paths = context.paths
    files, prints = read_rows(paths.files, SourceFile), read_fingerprints(visible(paths.shards, "*.parquet"))
    rows = place_heap(files, prints, read_rows(paths.links, Link), named_classes(context.dataset))
    if not any(row.split == HEAP or (row.status, row.split) == (OK, TRAIN) for row in rows):
        raise UserError(f"The source {context.dataset.source} has no picture that can be read and is not held out.")
    write_ledger(paths.ledger, read_ledger(paths.ledger))
    write_rows(paths.placed, rows)
    for sentence in describe_levels(rows, Pictures.at(paths.shards)):
        progress.say(f"{context.name}: {sentence}")


def list_heap(context: Context) -> None:
    """A few-shot model is not oversampled."""
    manifest = read_rows(context.paths.placed, SourceFile)
    _write_examples(context, manifest, summarise_heap(manifest))


def oversample(context: Context) -> None:
    balance.oversample(
        manifest := read_rows(context.paths.placed, SourceFile), context.dataset.balance, spark.running()
    )
    _write_examples(context, manifest, summarise(manifest))


def _write_examples(context: Context, manifest: list[SourceFile], summary: list[str]) -> None:
    write_rows(context.paths.manifest, manifest)
    write_rows(context.paths.examples, balance.examples_of(manifest))
    for sentence in summary:
        progress.say(f"{context.name}: {sentence}")
