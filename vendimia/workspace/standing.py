"""What became of the model that the last run selected, in words, and whether that needs a person."""

from collections.abc import Iterator
from dataclasses import dataclass

from vendimia.evaluation.verdict import checks_of, table
from vendimia.workspace.registry import AFTER_FORGETTING, Registry, Version

MAX_HELD = 3  # so many near misses in a row need a person too


@dataclass(frozen=True)
class Held:
    """A model that the gate held back, and that no person has ruled on since."""

    version: Version
    text: str  # why, what changed in the data, and what to do
    needs_person: bool


def held_back(registry: Registry, selected: Version | None) -> Held | None:
    """None if the selected model is in service, or if a person has chosen the champion since it was registered."""
    waiting = list(_unanswered(registry))
    if selected is None or selected not in waiting:
        return None
    is_stuck = sum(not each.gate.get("needs_person") for each in waiting) >= MAX_HELD  # a mended mishap is over
    text = outcome(registry, selected) + (f" That makes {len(waiting)} models in a row." if is_stuck else "")
    return Held(selected, text, is_stuck or bool(selected.gate.get("needs_person")))


def _unanswered(registry: Registry) -> Iterator[Version]:
    """The versions that failed a check, or wait for a person, since the champion last changed. The newest first."""
    changed = registry.assignments[-1].time if registry.assignments else 0
    for version in reversed(registry.versions):
        if registry.was_champion(version) or version.time < changed:
            return
        if not version.gate.get("promote") and (version.gate.get("checks") or version.gate.get("needs_person")):
            yield version


def outcome(registry: Registry, version: Version) -> str:
    """The gate's verdict on a version in a few sentences. For one that was held back, they say what to do."""
    champion, gate = registry.champion, version.gate
    subject = f"{version.version} ({version.record['winner']})"
    if version == champion and registry.assignments[-1].subject.startswith(AFTER_FORGETTING):
        return f"{subject} is the champion, as the one before held a forgotten picture."
    if version == champion:
        return f"{subject} is the champion: {gate['reason'] if gate['promote'] else 'it was promoted by hand'}."
    live = (
        f"{champion.version} is the champion"
        if champion
        else "there is no champion, so choose one with `vendimia promote`"
    )
    if registry.was_champion(version):
        return f"{subject} was promoted and later replaced; {live}."
    command = f"`vendimia promote {registry.name} {version.version}`"
    if gate.get("is_suspect"):
        advice = f"If that is a mistake, mend the source and run again. If it is meant, {command} says so."
    elif gate.get("needs_person"):
        advice = f"Check those pictures and any setting that changed, or take the model anyway with {command}."
    else:
        advice = f"More pictures may make up for it, or {command} takes it now." if gate.get("checks") else ""
    sentences = (f"{subject} was held back, as {gate['reason']}; {live}.", gate.get("changes"), advice)
    return " ".join(filter(None, sentences))


def with_table(text: str, version: Version) -> str:
    """The text, and a line for each of the gate's checks, for a message that cannot align columns."""
    rows = (
        f"- {row['Check']}: {row['Value']}, limit {row['Limit']}: {row['Result']}"
        for row in table(checks_of(version.gate))
    )
    return "\n".join([text, *rows])
