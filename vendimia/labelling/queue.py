"""`vendimia queue`: the table of the pictures most worth labelling."""

import hashlib
from io import StringIO

from vendimia import progress
from vendimia.labelling.guesses import SETTLED
from vendimia.labelling.learner import Learner
from vendimia.labelling.pool import Pool
from vendimia.labelling.sentences import accuracy_of, advice_of
from vendimia.layout import Workspace
from vendimia.tables import write_csv
from vendimia.workspace import labels
from vendimia.workspace.notes import editing_notes, read_notes

COLUMNS = ("file", "label", "confidence", "reason")
REMEMBERED = 100  # printed tables


def table(workspace: Workspace, name: str, count: int) -> str:
    learner = Learner(Pool(workspace, name))
    guesses = learner.guesses(labels.batches(workspace, name), set(read_notes(workspace, name).skipped))
    offers, stream = guesses.queue(count), StringIO()
    rows = ((o.entry.file, o.guess, f"{o.confidence:.4f}" if o.guess else "", o.reason) for o in offers)
    write_csv(stream, COLUMNS, rows)
    with editing_notes(workspace, name) as notes:
        notes.picked |= {offer.entry.hash: offer.picked for offer in offers}
        notes.offered |= {offer.entry.file: offer.entry.hash for offer in offers}
        notes.printed = [*notes.printed, hashlib.sha256(stream.getvalue().encode()).hexdigest()][-REMEMBERED:]
    progress.say(f"{name}: {len(guesses.labelled):,} labelled. {accuracy_of(guesses)} {advice_of(guesses.change)}")
    if guesses.change is not None and guesses.change < SETTLED:
        progress.say("More labels have stopped helping.")
    if not offers:
        progress.say("No picture is waiting for a label.")
    return stream.getvalue()
