"""Read params.yaml, and edit it with the user's comments kept."""

import copy
import functools
import io
import json
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from pydantic import ValidationError
from ruamel.yaml import YAML, YAMLError
from ruamel.yaml.comments import CommentedMap, CommentedSeq

from vendimia import progress
from vendimia.config.schema import HEAP_CANDIDATE, Candidate, Dataset, Params, parse_classes, suggestion
from vendimia.errors import UserError

TEMPLATE = Path(__file__).with_name("template.yaml")
MAX_BYTES = 2**20
_TEXT_SETTINGS = {"source", "part", "group_pattern", "weights", "architecture", "notify"}


@dataclass(frozen=True, kw_only=True)
class Changes:
    """What one `vendimia run` asks to save to params.yaml."""

    name: str | None = None
    source: str | None = None
    classes: str | Sequence[str] | Mapping[str, str] | None = None
    preset: str | None = None
    only: str | None = None
    budget: str | None = None
    update_presets: bool = False
    assignments: Sequence[str] = ()  # KEY=VALUE, as typed
    values: Mapping[str, Any] = field(default_factory=dict)  # the same from Python


def _yaml() -> YAML:
    yaml = YAML()
    yaml.preserve_quotes = True
    yaml.width = 1000
    yaml.indent(mapping=2, sequence=4, offset=2)
    return yaml


def read_document(path: Path) -> Any:
    """For editing, with its comments."""
    return _read(path, _yaml().load)


def peek(path: Path) -> Any:
    """For reading only. A run does so dozens of times, and the parser that keeps comments is slow."""
    return _read(path, _parsed)


@functools.lru_cache(maxsize=4)
def _parsed(text: str) -> Any:
    return _yaml().load(text)


def _read(path: Path, parse: Callable[[str], Any]) -> Any:
    try:
        if path.stat().st_size > MAX_BYTES:
            raise UserError(f"{path.name} is larger than 1 MiB, which no settings file needs.")
        text = path.read_text(encoding="utf-8-sig")
        document = parse(text)
    except FileNotFoundError:
        raise UserError(
            f"{path.parent} is not a workspace: name one with -C, or make one with `vendimia -C DIR run SOURCE`."
        ) from None
    except UnicodeDecodeError:
        raise UserError(f"{path.name} is not UTF-8 text: save it again with that encoding.") from None
    except YAMLError as error:
        mark = getattr(error, "problem_mark", None)
        problem = str(getattr(error, "problem", error)).splitlines()[0].split(" with value")[0]
        hint = "; indent with spaces, not tabs" if "\\t" in problem else ""
        if odd := re.search(r"[^\S \t\n]", text):  # as in text that was pasted from a web page
            line = text.count("\n", 0, odd.start()) + 1
            hint += f"; line {line} has the character U+{ord(odd[0]):04X}, which only looks like a space"
        raise UserError(f"{path.name}{f', line {mark.line + 1}' if mark else ''}: {problem}{hint}.") from None
    if not isinstance(document, dict):
        raise UserError(f"{path.name} holds no settings: restore it with `git checkout {path.name}`.")
    return document


def dump(document: Any) -> str:
    stream = io.StringIO()
    _yaml().dump(document, stream)
    return stream.getvalue()


def explain(error: ValidationError) -> str:
    """Pydantic's first error, as `key: problem.`"""
    first = error.errors()[0]
    where = ".".join(str(part) for part in first["loc"] if part != "[key]")
    if first["type"] == "value_error":
        problem = str(first["ctx"]["error"])
    elif first["type"] == "missing":
        problem = "is missing"
    elif first["type"] in ("model_type", "dict_type"):
        problem = f"should hold `key: value` settings, not {first['input']!r}"
    else:
        problem = f"{first['msg'].removeprefix('Input ')}, not {first['input']!r}"
        problem += " (put text in quotes)" if first["type"] == "string_type" else ""
    return f"{where}{': ' if where else ''}{problem}{'' if problem.endswith('?') else '.'}"


def validate(document: Any) -> Params:
    try:
        return Params.model_validate(document)
    except ValidationError as error:
        raise UserError(f"params.yaml: {explain(error)}") from None


def load_params(path: Path) -> Params:
    return validate(peek(path))


def known_dataset(names: Any, name: str) -> str:
    if name not in names:
        advice = suggestion(name, names) if names else "add one with `vendimia run SOURCE`"
        raise UserError(f"There is no data set '{name}' in this workspace; {advice.removesuffix('?')}.")
    return name


def apply(document: Any, changes: Changes) -> None:
    """Edit the document in place. Without a name, data set settings go to every data set."""
    if changes.update_presets:
        _update_presets(document)
    datasets = _section(document, "datasets")
    if changes.name and changes.source:
        datasets.fa.set_block_style()
        _section(datasets, changes.name)["source"] = changes.source
    names = [known_dataset(datasets, changes.name)] if changes.name else list(datasets)
    if changes.classes is not None and len(names) > 1:
        raise UserError("--classes is for one data set: say which with --name.")
    for name in names:
        dataset = _section(datasets, name)
        if changes.classes is not None:
            dataset["classes"] = _classes(changes.classes)
        if changes.preset:
            dataset.update(preset=changes.preset, only=[])
        if changes.only is not None:
            dataset["only"] = inline([key.strip() for key in changes.only.split(",") if key.strip()])
        if changes.budget:
            dataset.update(budget=None if changes.budget.lower() == "none" else changes.budget)
    complete(document)
    saved = {name: copy.copy(datasets[name]["rename"]) for name in names}
    for assignment in changes.assignments:
        key, equals, text = (part.strip() for part in assignment.partition("="))
        if not equals or not key:
            raise UserError(f"--set takes KEY=VALUE, such as seed=1, not '{assignment}'.")
        for section, last, is_text in _resolve(document, names, key):
            section[last] = (text or None) if is_text else _value(key, text)
    for key, value in changes.values.items():
        for section, last, _ in _resolve(document, names, key):
            section[last] = inline(json.loads(json.dumps(value, default=str)))  # as plain data, with paths as text
    if any("rename." in key.partition("=")[0] for key in (*changes.assignments, *changes.values)):
        for name in names:
            _rename_again(_section(datasets[name], "rename"), saved[name] or {})
    candidates = _section(document, "candidates")
    if HEAP_CANDIDATE not in candidates and any(each.get("classes") for each in datasets.values()):
        candidates[HEAP_CANDIDATE] = inline(dict(read_document(TEMPLATE)["candidates"][HEAP_CANDIDATE]))
    _unfold(document)


def _rename_again(rename: dict[str, str], saved: Mapping[str, str]) -> None:
    """Make a new entry for a class that was renamed before reach the source, to which the setting is applied once."""
    added = {old: new for old, new in rename.items() if old not in saved}
    rename.update({old: added[new] for old, new in saved.items() if rename.get(old) == new and str(new) in added})


def _unfold(value: Any) -> bool:
    """Put every map that has a key with a space in block style, with all that holds it. Returns whether there is one.

    `dvc exp run -S` writes the file again, and breaks a long flow map's lines inside such keys, which is not YAML.
    """
    if not isinstance(value, CommentedMap | CommentedSeq):
        return False
    keys, parts = (value, value.values()) if isinstance(value, dict) else ((), value)
    if is_needed := any([*map(_unfold, parts), *(" " in str(key) for key in keys)]):
        value.fa.set_block_style()
    return is_needed


def _classes(given: str | Sequence[str] | Mapping[str, str]) -> CommentedMap:
    plain = given if isinstance(given, str) else dict(given) if isinstance(given, Mapping) else list(given)
    try:
        return CommentedMap(parse_classes(plain))
    except ValueError as error:
        raise UserError(f"--classes: {error}.") from None


def _update_presets(document: Any) -> None:
    """Give the template's presets its candidates. No name is removed, and what the user changed stays as it is."""
    ours, template = _section(document, "candidates"), read_document(TEMPLATE)["candidates"]
    built_in = {preset for candidate in template.values() for preset in candidate.get("presets", [])}
    before, former = validate(document).candidates, read_document(TEMPLATE.with_name("former.yaml"))
    for key, new in template.items():
        if key not in ours:
            ours[key] = inline(json.loads(json.dumps(new)))  # without the template's comments
            progress.say(f"The new presets add the candidate {key}.")
            continue
        old, released = before[key], [new, *former.get(key, [])]
        if _definition(old) not in (_definition(Candidate.model_validate(each)) for each in released):
            progress.say(f"The candidate {key} has settings of yours, and stays as it is.")
            continue
        presets = [*new.get("presets", []), *(preset for preset in old.presets if preset not in built_in)]
        if _definition(old) != _definition(Candidate.model_validate(new)):
            ours[key] = inline(json.loads(json.dumps(new)) | {"presets": old.presets})
            progress.say(f"The candidate {key} gets this release's settings.")
        if set(presets) != set(old.presets):
            ours[key]["presets"] = inline(presets)
            progress.say(f"The new presets have the candidate {key} in {', '.join(presets) or 'no preset'}.")


def _definition(candidate: Candidate) -> dict[str, Any]:
    return candidate.model_dump(exclude={"presets"})


def complete(document: Any) -> None:
    """Write out the settings that were left to their defaults: DVC can depend only on keys that exist."""
    defaults = Dataset(source="-").model_dump(exclude={"source"})
    document.setdefault("seed", Params.model_fields["seed"].default)
    for name in _section(document, "datasets"):
        dataset = _section(document["datasets"], name)
        dataset.update({key: inline(value) for key, value in defaults.items() if key not in dataset})


def inline(value: Any) -> Any:
    """The value in YAML's flow style, which is written on one line."""
    yaml = YAML(typ="safe")
    yaml.default_flow_style = True
    yaml.sort_base_mapping_type_on_output = False  # type: ignore[assignment]
    stream = io.StringIO()
    yaml.dump([value], stream)
    return _yaml().load(stream.getvalue())[0]


def _section(parent: Any, key: str) -> Any:
    if parent.get(key) is None:
        parent[key] = CommentedMap()
    if not isinstance(parent[key], dict):
        raise UserError(f"params.yaml: {key} should hold `key: value` settings, not {parent[key]!r}.")
    return parent[key]


def _resolve(document: Any, names: list[str], key: str) -> Iterator[tuple[Any, str, bool]]:
    """Resolve a dotted key to (section, last key, whether the value is always text), once for each data set."""
    path = key.split(".")
    if path[0] in document.get("candidates", ()) and path[0] not in {*Params.model_fields, *Dataset.model_fields}:
        path = ["candidates", *path]
    targets = [["datasets", name, *path] for name in names] if path[0] in Dataset.model_fields else [path]
    for target in targets:
        # Class names and Spark's keys may hold dots themselves.
        depth = 3 if target[2:3] in (["rename"], ["classes"]) else 2 if target[1:2] == ["spark_conf"] else len(target)
        free_key = ".".join(target[depth:])
        *parents, last = [*target[:depth], free_key] if free_key else target
        section = document
        for parent in parents:
            section = _section(section, parent)
        yield section, last, bool(free_key) or last in _TEXT_SETTINGS or parents[2:] == ["columns"]


def _value(key: str, text: str) -> Any:
    try:
        return _yaml().load(text)
    except YAMLError:
        raise UserError(f"--set {key}: '{text}' is not a YAML value; put text in quotes.") from None
