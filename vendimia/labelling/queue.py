"""`vendimia queue`: the table of the pictures most worth labelling."""

import hashlib
from io import StringIO

from vendimia import progress
from vendimia.labelling.guesses import RECENT, SETTLED, Guesses
from vendimia.labelling.learner import Learner
from vendimia.labelling.pool import Pool
from vendimia.layout import Workspace
from vendimia.tables import write_csv
from vendimia.workspace import labels
from vendimia.workspace.notes import editing_notes, read_notes

COLUMNS = ("file", "label", "confidence", "reason")
REMEMBERED = 100  # printed tables


def open_learner(workspace: Workspace, name: str) -> Learner:
    pool = Pool(workspace, name)
    pool.add_outside(pool.labels(labels.batches(workspace, name)))
    return Learner(pool)


def table(workspace: Workspace, name: str, count: int) -> str:
    learner = open_learner(workspace, name)
    guesses = learner.guesses(labels.batches(workspace, name), set(read_notes(workspace, name).skipped))
    offers, stream = guesses.queue(count), StringIO()
    rows = ((o.entry.file, o.guess, f"{o.confidence:.4f}" if o.guess else "", o.reason) for o in offers)
    write_csv(stream, COLUMNS, rows)
    with editing_notes(workspace, name) as notes:
        notes.picked |= {offer.entry.hash: offer.picked for offer in offers}
        notes.printed = [*notes.printed, hashlib.sha256(stream.getvalue().encode()).hexdigest()][-REMEMBERED:]
    progress.say(f"{name}: {len(guesses.labelled):,} labelled. {accuracy_of(guesses)} {advice_of(guesses.change)}")
    if not offers:
        progress.say("No picture is waiting for a label.")
    return stream.getvalue()


def accuracy_of(guesses: Guesses) -> str:
    if not (found := guesses.estimate()):
        return "The accuracy on unlabelled pictures is unknown until some of those drawn at random have a label."
    return (
        f"The guesses are right on {found.right:,} of {found.count:,} pictures drawn at random "
        f"(95% interval: {found.low:.0%} to {found.high:.0%})."
    )


def advice_of(change: float | None) -> str:
    if change is None:
        return f"After {2 * RECENT} labels from the queue, it will show whether more still help."
    verdict = "More labels have stopped helping" if change < SETTLED else "More labels still help"
    return f"{verdict}: the queue's last {RECENT} changed {change:.1%} of the guesses."
