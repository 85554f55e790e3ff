"""`vendimia evaluate`: score a version on labelled pictures from anywhere."""

import hashlib
import tempfile
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from pydantic import ValidationError

from vendimia import progress, storage
from vendimia.caching import cache_path
from vendimia.config.params import explain, known_dataset, load_params
from vendimia.config.schema import Dataset, check_name
from vendimia.data import saved_sets
from vendimia.data.feedback import Label
from vendimia.data.groups import Components
from vendimia.data.hints import pictures_of
from vendimia.data.links import find_links
from vendimia.data.names import label_key, listed
from vendimia.data.records import OK, PERSON, TEST, Example, Fingerprint, SourceFile
from vendimia.data.scan import group_by_pattern
from vendimia.data.shards import Pictures, read_fingerprints, serialised, shard_row
from vendimia.data.sources import Found, is_remote, list_source
from vendimia.errors import UserError
from vendimia.evaluation.metrics import scores
from vendimia.evaluation.scoring import Scorer
from vendimia.images.decode import Unreadable
from vendimia.images.keypoints import keypoints
from vendimia.layout import Workspace
from vendimia.models.classifier import Classifier, content_of
from vendimia.parallel import chunks, ordered_map
from vendimia.report.headline import accuracy_sentence, never_right
from vendimia.report.results import Scores
from vendimia.tables import read_rows
from vendimia.workspace import labels, renames, store
from vendimia.workspace.guard import exclusive
from vendimia.workspace.registry import Version

COPY, UNKNOWN = "copy of a training picture", "of a class that the model does not know"


@dataclass(frozen=True, kw_only=True)
class Evaluation:
    version: str
    scores: Scores
    headline: list[str]
    left_out: dict[str, int]  # how many files, for each reason
    saved_as: str | None


def evaluate(
    workspace: Workspace,
    reference: str,
    source: str,
    save_as: str | None = None,
    reading: Mapping[str, str] | None = None,
) -> Evaluation:
    """`reading` holds settings for an ambiguous source, such as `columns.label`."""
    name, version = store.resolve(workspace, reference)
    datasets = load_params(workspace.params).datasets
    if save_as is not None:
        known_dataset(datasets, name)
        try:
            check_name(save_as)
        except ValueError as error:
            raise UserError(f"{error}.") from None
    model = store.open_model(workspace, f"{name}@{version.version}")
    with tempfile.TemporaryDirectory(prefix="vendimia-") as scratch:
        dataset = datasets.get(name) or Dataset(source="-")
        location = source if is_remote(source) else storage.absolute(source)
        found = _labelled_files(workspace, _readings(location, dataset, reading or {}), Path(scratch))
        if not found:
            raise UserError(f"{source} has no labelled pictures: give each class a folder, or add a table.")
        pictures, rows = _read(found, Path(scratch)), [each.row for each in found]
        names = list(map(renames.since(workspace, name, version, ()), model.classes))
        given = [row.label for row in rows]
        today = renames.naming_now(workspace, name).since((), names)  # its labels are read as the source's are
        for row in rows:
            row.label = today(row.label)
        _leave_out_repeats(rows)
        examples = _without_copies(workspace, name, version, model, rows, pictures, names, dataset.group_pattern)
        left_out = dict(Counter(row.status for row in rows if row.status != OK).most_common())
        reasons = ", ".join(f"{reason} ({count:,})" for reason, count in left_out.items())
        if not examples:
            raise UserError(f"Nothing in {source} can be scored: {reasons}. The model knows {listed(model.classes)}.")
        result = scores(Scorer(pictures, None, "Evaluating").outcomes(model, examples, names))
        if save_as is not None:
            _save(workspace, name, save_as, found, given)
    headline = [accuracy_sentence(result, "pictures"), *never_right(result), *[f"Left out: {reasons}."] * bool(reasons)]
    return Evaluation(
        version=version.version, scores=Scores(**result), headline=headline, left_out=left_out, saved_as=save_as
    )


def _readings(location: str, dataset: Dataset, given: Mapping[str, str]) -> list[Dataset]:
    """The settings to try. The data set's columns count if the table has them; its layout only settles a doubt."""
    plain = Dataset(source=location, rename=dataset.rename)
    if not given:
        return [
            plain.model_copy(update={"columns": dataset.columns}),
            plain,
            dataset.model_copy(update={"source": location}),
        ]
    if unknown := [key for key in given if key not in ("part", "layout") and not key.startswith("columns.")]:
        raise UserError(f"`evaluate` takes the settings part, layout and columns.*, not '{unknown[0]}'.")
    columns = {key.removeprefix("columns."): value for key, value in given.items() if key.startswith("columns.")}
    try:
        settings = {"part": given.get("part"), "layout": given.get("layout"), "columns": columns}
        return [Dataset.model_validate(plain.model_dump() | settings)]
    except ValidationError as error:
        raise UserError(explain(error)) from None


def _labelled_files(workspace: Workspace, readings: Sequence[Dataset], scratch: Path) -> list[Found]:
    errors = []
    for settings in readings:
        try:
            source = list_source(settings, workspace.root, scratch / "unpacked")
        except UserError as error:
            errors.append(error)
            continue
        if found := [each for each in source.found if each.row.label]:
            progress.say(f"Read from {source.layout}.")
            source.unpack()
        return found
    raise errors[len(errors) // 2]  # that of the given settings, or of the plain ones


def _read(found: Sequence[Found], scratch: Path) -> Pictures:
    """Decode the files into shards, and fill in their rows' hashes and problems."""

    def decoded(entry: Found) -> dict[str, object] | None:
        if isinstance(content := content_of(entry.location) if entry.listed.size >= 0 else Unreadable(), Unreadable):
            entry.row.status = "unreadable"
            return None
        entry.row.hash = hashlib.sha256(content).hexdigest()
        row = shard_row(entry.row.hash, content)
        entry.row.status = "unreadable" if row["problem"] else entry.row.status
        return row

    rows = filter(None, progress.track(ordered_map(decoded, found), "Reading", len(found)))
    for number, part in enumerate(chunks(rows, 256)):
        (scratch / f"{number}.parquet").write_bytes(serialised(part))
    return Pictures.at(scratch)


def _leave_out_repeats(rows: Sequence[SourceFile]) -> None:
    same = defaultdict(list)
    for row in rows:
        if row.status == OK:
            same[row.hash].append(row)
    for first, *others in same.values():
        if any(label_key(row.label) != label_key(first.label) for row in others):
            first.status = "conflicting labels"
        for row in others:
            row.status = "duplicate" if first.status == OK else first.status


def _without_copies(
    workspace: Workspace,
    name: str,
    version: Version,
    model: Classifier,
    rows: Sequence[SourceFile],
    pictures: Pictures,
    classes: Sequence[str],
    pattern: str | None,
) -> list[Example]:
    """The pictures to score, in their groups. The others' rows say why not."""
    paths, scratch = workspace.dataset(name), cache_path("scratch", workspace.cache).parent
    manifest = [
        row for row in read_rows(store.versioned(workspace, name, version, paths.manifest), SourceFile) if row.hash
    ]
    trained = [row for row, hit in zip(manifest, model.bundle.trained_on(r.hash for r in manifest), strict=True) if hit]
    earlier = Pictures(store.versioned_folder(workspace, name, version, paths.shards).values())
    prints = _with_keypoints(earlier, trained, scratch) | read_fingerprints(
        pictures.shards, whole=True, scratch=scratch
    )
    progress.say("Looking for copies of the training pictures.")
    links = find_links(
        pictures_of([*trained, *rows], prints), None, scratch=scratch, known={row.hash for row in trained}
    )
    copies = Components((link.first, link.second) for link in links)
    for row in (*trained, *rows) if pattern else ():
        if row.hash and (group := group_by_pattern(str(pattern), row)):
            copies.join(row.hash, f"pattern {group}")
    seen = {copies[row.hash] for row in trained}
    for row in rows:
        if row.status == OK:
            row.status = COPY if copies[row.hash] in seen else OK if row.label in classes else UNKNOWN
    used = [row for row in rows if row.status == OK]
    for row in used:
        if row.group:
            copies.join(row.hash, f"group {row.group}")
    return [Example(hash=row.hash, label=row.label, group=copies[row.hash], split=TEST, repeats=1) for row in used]


def _with_keypoints(pictures: Pictures, rows: Sequence[SourceFile], scratch: Path) -> dict[str, Fingerprint]:
    """Release 0.1.0's shards have none."""
    prints = read_fingerprints(pictures.shards, whole=True, scratch=scratch)
    lacking = [row.hash for row in rows if not prints[row.hash].keypoints]
    for content, found in zip(lacking, ordered_map(lambda key: keypoints(pictures[key]), lacking), strict=True):
        prints[content] = replace(prints[content], keypoints=found)
    return prints


def _save(workspace: Workspace, name: str, title: str, found: Sequence[Found], given: Sequence[str]) -> None:
    """With the labels as they were `given`, since each run renames them."""
    stored = {
        each.row.hash: Label(label=label, by=PERSON, name=each.row.file, group=each.row.group, location=each.location)
        for each, label in zip(found, given, strict=True)
        if each.row.status in (OK, UNKNOWN)
    }
    with exclusive(workspace):
        labels.restore(workspace)
        labels.save_set(workspace, name, saved_sets.batch_of(workspace.dataset(name).saved_sets, title, stored))
