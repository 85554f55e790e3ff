"""Reconcile this clone's registry with what another clone published at the same time. No model is lost.

Published tags never change. This clone's unpublished versions follow them under the next free numbers, and their
promotions are decided again: by the gate, or by the last person who chose a champion.
"""

from collections.abc import Collection
from typing import Any

from vendimia import progress
from vendimia.evaluation.verdict import Verdict
from vendimia.layout import Workspace
from vendimia.workspace import promotion
from vendimia.workspace.registry import ROLLED_BACK, Assignment, Registry, Version

_WAITING = Verdict(False, "another clone published first, and it has yet to go through the gate again")
_ROLLED_BACK = Verdict(False, ROLLED_BACK)
_OVERRULED = Verdict(False, "a person chose the champion")


def reconcile(ours: Registry, theirs: Registry, unpublished: Collection[str]) -> dict[str, str | None]:
    """The tags to set or, for None, to delete here, before the remote's own are taken."""
    own = [entry for tag, entry in ours.tags().items() if tag in unpublished]
    has_new_champion = any(last not in ours.assignments for last in theirs.assignments[-1:])
    if not own or not (has_new_champion or any(tag in unpublished for tag in theirs.tags())):
        return {}

    manual = _last_manual_promotion(ours, own)
    is_latest = manual is not None and all(manual.time >= each.time for each in theirs.assignments)
    # Versions that only this clone still has keep their numbers too.
    fixed = [*theirs.versions, *(each for each in ours.versions if each not in own)]
    highest = max((each.number for each in fixed), default=0)
    drafts, now = [], {each.commit: each for each in theirs.versions}
    # An undo registers an earlier model anew, so a version that this clone already knew is no duplicate.
    unseen = {each.identity: each for each in theirs.versions if each.identity and each not in ours.versions}
    for version in (entry for entry in own if isinstance(entry, Version)):
        if duplicate := now.get(version.commit) or unseen.get(version.identity):
            progress.say(f"Another clone published the model of {ours.tag_of(version)} as {duplicate.version}.")
            now[version.commit] = duplicate
            continue
        number = version.version if version.number > highest else f"v{highest + 1}.0.0"
        if number != version.version:
            progress.say(f"Another clone published first, so this one's {ours.tag_of(version)} is now {number}.")
        drafts.append(theirs.draft_version(number, version.commit, _record(ours, version, is_overruled=is_latest)))
        now[version.commit], highest = theirs.versions[-1], theirs.versions[-1].number

    if manual and is_latest and manual.commit in now:
        drafts.append(theirs.draft_promotion(now[manual.commit]))
    elif manual:
        progress.say(f"Another clone chose a champion later, which overrides this one's '{manual.subject}'.")
    # Git writes them in this order, so that each version has its new tag before its old one is replaced.
    tags: dict[str, str | None] = dict(reversed(drafts))
    return tags | {tag: None for tag in map(ours.tag_of, own) if tag not in tags}


def _last_manual_promotion(ours: Registry, own: Collection[Version | Assignment]) -> Assignment | None:
    """The last promotion, if it is unpublished and was made by a person, not by the gate."""
    return last if (last := ours.manual_promotion) in own else None


def _record(ours: Registry, version: Version, *, is_overruled: bool) -> dict[str, Any]:
    if not version.record:  # registered by hand, so there is nothing to gate
        return {}
    verdict = _ROLLED_BACK if ours.was_rolled_back(version) else _OVERRULED if is_overruled else _WAITING
    return version.record | {"gate": vars(verdict)}


def gate_waiting(workspace: Workspace, name: str, unpublished: Collection[str]) -> None:
    """Gate the versions that `reconcile` renumbered. If this is interrupted, the next call gates the rest."""
    registry = Registry(workspace, name)
    own = [entry for tag, entry in registry.tags().items() if tag in unpublished]
    waiting = [each for each in registry.versions if each in own and each.gate.get("reason") == _WAITING.reason]
    is_overruled = _last_manual_promotion(registry, own)
    for version in waiting:
        if is_overruled:
            registry.amend(version, version.record | {"gate": vars(_OVERRULED)})
            continue
        verdict = promotion.gate_again(workspace, name, version)
        outcome = "is the champion" if verdict.promote else "was not promoted"
        progress.say(f"{registry.tag_of(version)} went through the gate again, and {outcome}: {verdict.reason}.")
