"""Compare today's labelled pictures with those that the champion was built from.

Scores cannot show that two folders were swapped: a model learns wrong labels as well as right ones, and the champion
then looks bad on them. Only the earlier data can, and it does not say which side is right.
"""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass

from vendimia.data.balance import group_weights
from vendimia.data.forgotten import FORGOTTEN
from vendimia.data.names import listed
from vendimia.data.records import CONFLICT, HEAP, OK, PERSON, SOURCE, SourceFile
from vendimia.evaluation.metrics import Outcome
from vendimia.evaluation.verdict import AT_MOST, Check

MAX_RELABELLED = 0.04  # of all labels
MAX_LOSS = 0.3  # of one class
FEW = 3  # pictures, which loosen both limits where there are very few in all
FLOOD = 12  # fewer unfamiliar pictures are never too many: so many make a new kind familiar
SETTLING = 30  # champions in a row, after which unfamiliar pictures are a class's own
_TWO_LABELS = "two labels at once"
_IF_RENAMED = " (if it was only renamed, `--set rename.OLD=NEW` says so)"


@dataclass(frozen=True, kw_only=True)
class DataChanges:
    checks: list[Check]
    sentence: str
    disputed: set[str]  # the pictures that the source now labels otherwise, and which can judge neither model
    unsettled: list[dict[str, float]]  # see `compare`
    settled: int


def compare(
    before: Sequence[SourceFile],
    today: Sequence[SourceFile],
    *,
    name_today: Callable[[str], str],
    guesses: Sequence[Outcome],
    unfamiliar: Mapping[str, float],
    unsettled: Sequence[Mapping[str, float]],
    vanished: Sequence[str],
    accept_shrink: bool,
) -> DataChanges:
    """Check that few labels changed, and that no class lost much or was flooded, between two manifests.

    A class loses the pictures that the source now labels otherwise, and as many as it has shrunk by. `guesses` are the
    champion's answers for a sample of the new pictures. One counts as a class's if the guess is that class and `ok`,
    since a source that was exported anew has no hash in common with the old one. Classes in `vanished` are lost whole.

    `unfamiliar` has the share of each class's new pictures that are unlike the champion's. They may be a new kind or
    junk. So a person must agree to many of them, they make up for no removal, and taking them away again is no loss.
    `unsettled` has their weight by class for each recent champion, the oldest first, and the result adds today's.
    """
    forgotten = {row.hash for row in today if row.status == FORGOTTEN}
    used = [row for row in before if row.hash not in forgotten and row.status == OK and row.labelled_by == SOURCE]
    old, new, was = _weights(used), _weights(today), {row.hash: name_today(row.label) for row in used}
    now, corrected, earlier = _labels(today), _corrected(today), _corrected(before)
    moves = {content: (label, now[content]) for content, label in was.items() if now.get(content, label) != label}
    disputed, added = moves.keys() - corrected, new.keys() - old.keys()
    removed = {content for content in old if content not in now}
    sure = {each.hash: each.predicted for each in guesses if each.hash in added and not each.unsure}
    denied = {content: (label, now[content]) for content, label in sure.items() if now[content] != label}

    arrived = _by_class(now, new, added)
    strange = +_summed((label, arrived[label] * share) for label, share in unfamiliar.items())
    gone = shrunk = _by_class(was, old, removed)
    pending = []
    for stored in unsettled:
        came = _summed((name_today(label), weight) for label, weight in stored.items())
        pending.append(came - shrunk)
        shrunk = shrunk - came
    pending = [*pending, strange][-SETTLING:]
    sizes = _by_class(was, old, old) - (gone - shrunk) + _by_class(sure, new, sure)
    lost = _by_class(was, old, disputed) + _by_class(sure, new, denied)
    if not accept_shrink:
        lost += shrunk - (arrived - strange)
    losses = {label: (lost[label] / size, max(MAX_LOSS, FEW / (size + FEW))) for label, size in sorted(sizes.items())}
    losses |= dict.fromkeys(vanished, (1.0, MAX_LOSS))

    checks = []
    if kept := len(old) - len(removed):
        limit = max(MAX_RELABELLED, FEW / kept)
        checks.append(Check.of("labels that the source changed", len(disputed) / kept, AT_MOST, limit))
    checks += _nearest_to_limit(losses, "pictures that {} lost")
    totals = _by_class(now, new, new)
    floods = {
        label: (weight / totals[label], max(MAX_LOSS, FLOOD / totals[label])) for label, weight in strange.items()
    }
    checks += _nearest_to_limit(floods, "pictures of {} that are new and unlike the champion's")
    parts = [
        _counted("added", [now[content] for content in added]),
        _counted("removed", [was[content] for content in removed]),
        _counted("relabelled", [" → ".join(move) for move in moves.values()]),
        _counted("added against the champion's sure answer", [" → ".join(move) for move in denied.values()]),
        _counted("labelled by a person", [now[content] for content in corrected.keys() - earlier]),
        _counted("no longer labelled by a person", [earlier[content] for content in earlier.keys() - corrected]),
        f"no class {listed([repr(label) for label in vanished])} any more{_IF_RENAMED}" if vanished else "",
    ]
    heap = sum(row.split == HEAP and row.labelled_by == SOURCE for row in today)
    return DataChanges(
        checks=checks,
        sentence="; ".join(filter(None, parts)) or "no label has changed",
        disputed=set(disputed),
        unsettled=[{label: round(weight, 2) for label, weight in sorted(each.items())} for each in pending],
        settled=max(0, round(len(new) + heap - sum(each.total() for each in pending))),
    )


def _nearest_to_limit(shares: Mapping[str, tuple[float, float]], title: str) -> list[Check]:
    """The check of the one class, if there is any, whose share has used most of its limit. `title` takes its name."""
    ranked = sorted(shares.items(), key=lambda item: (-item[1][0] / item[1][1], item[0]))
    return [
        Check.of(title.format(f"'{label}'" if share else "any class"), share, AT_MOST, limit)
        for label, (share, limit) in ranked[:1]
    ]


def _summed(weights: Iterable[tuple[str, float]]) -> Counter[str]:
    """The sum for each label, as a Counter, whose subtraction stops at zero."""
    sums: Counter[str] = Counter()
    for label, weight in weights:
        sums[label] += weight  # type: ignore[assignment]  # it adds floats too
    return sums


def _by_class(labels: Mapping[str, str], weights: Mapping[str, float], contents: Iterable[str]) -> Counter[str]:
    """The weight of these pictures in each class. Both mappings are by hash."""
    return _summed((labels[content], weights[content]) for content in sorted(weights.keys() & contents))


def _weights(manifest: Sequence[SourceFile]) -> dict[str, float]:
    """The source's labelled pictures that are used, by hash. A burst of frames weighs as much as a usual group."""
    rows = [row for row in manifest if row.status == OK and row.labelled_by == SOURCE]
    weights = group_weights([row.group for row in rows]).tolist() if rows else []
    return {row.hash: weight for row, weight in zip(rows, weights, strict=True)}


def _labels(manifest: Sequence[SourceFile]) -> dict[str, str]:
    """Each picture's label, also where it is left out as a copy. The row that is used outranks the others."""
    rows = (row for row in manifest if row.label and row.labelled_by in (SOURCE, PERSON))
    ranked = sorted(rows, key=lambda row: row.status == OK)
    return {row.hash: _TWO_LABELS if row.status == CONFLICT else row.label for row in ranked}


def _corrected(manifest: Sequence[SourceFile]) -> dict[str, str]:
    """The labels in use that are a person's, by hash."""
    return {row.hash: row.label for row in manifest if row.labelled_by == PERSON and row.status == OK}


def _counted(what: str, kinds: Sequence[str]) -> str:
    """Such as `12 pictures removed (esca 10, rot 2)`, or nothing for none."""
    counts = sorted(Counter(kinds).items(), key=lambda item: (-item[1], item[0]))
    detail = listed([f"{kind} {count:,}" for kind, count in counts], 4)
    return f"{len(kinds):,} picture{'' if len(kinds) == 1 else 's'} {what} ({detail})" if kinds else ""
