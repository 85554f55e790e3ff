"""A bounded log of the answers that `serve` and `sort` gave. It holds no picture and no file name.

Each picture is known by the start of its hash and by its sketch. Format 1 had no sketches, and gains their table when
it is next written to.
"""

import sqlite3
import time
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager

import numpy as np

from vendimia.errors import UserError
from vendimia.evaluation import drift
from vendimia.evaluation.drift import Answer, Profile
from vendimia.images.sketch import near_copy, numbers_of
from vendimia.layout import Workspace
from vendimia.workspace.registry import Version

KEPT, MAX_DAYS = 10_000, 30
QUIET = 2000  # answers without drift, after which it is news again
FORMAT = 2
_TABLES = f"""
CREATE TABLE IF NOT EXISTS answers (
    id INTEGER PRIMARY KEY AUTOINCREMENT, time REAL, model TEXT, picture TEXT, label TEXT, confidence REAL,
    unfamiliar INTEGER, UNIQUE (model, picture));
CREATE INDEX IF NOT EXISTS recent ON answers (model, id);
CREATE TABLE IF NOT EXISTS sketches (id INTEGER PRIMARY KEY, picture TEXT UNIQUE, sketch BLOB);
CREATE TABLE IF NOT EXISTS alerts (model TEXT PRIMARY KEY, last_answer INTEGER);
PRAGMA user_version = {FORMAT};
"""
_BY_PICTURE = ("answers", "sketches")


class AnswerLog:
    def __init__(self, workspace: Workspace, name: str) -> None:
        self.path = workspace.state / "answers" / f"{name}.sqlite"

    def add(
        self, version: Version, answers: Sequence[tuple[str, Answer]], sketches: Mapping[str, bytes] | None = None
    ) -> None:
        """Log answers by their pictures' hashes. A picture that is sent again, or a near-identical one, counts once.

        `sketches` has pictures' sketches by hash. A picture without one is compared by the sketch that it had before.
        """
        given = [(content[:16], sketches[content]) for content, _ in answers if sketches and content in sketches]
        with self._writing() as database:
            database.executemany("INSERT OR REPLACE INTO sketches VALUES (NULL, ?, ?)", given)
            keys = _counted_as(database, version, [content[:16] for content, _ in answers])
            rows = [(time.time(), version.commit, key, *answer) for key, (_, answer) in zip(keys, answers, strict=True)]
            database.executemany("INSERT OR REPLACE INTO answers VALUES (NULL, ?, ?, ?, ?, ?, ?)", rows)
            for table in _BY_PICTURE:
                oldest = f"SELECT id FROM {table} ORDER BY id DESC LIMIT 1 OFFSET ?"
                database.execute(f"DELETE FROM {table} WHERE id <= ({oldest})", [KEPT])

    def recent(self, version: Version) -> list[Answer]:
        """The newest first."""
        if not self.path.exists():
            return []
        query = (
            "SELECT label, confidence, unfamiliar FROM answers WHERE model = ? AND time > ? ORDER BY id DESC LIMIT ?"
        )
        with closing(sqlite3.connect(self.path, timeout=10)) as database:
            if not self._format(database):  # it is just being made
                return []
            rows = database.execute(query, [version.commit, time.time() - MAX_DAYS * 86400, max(drift.WINDOWS)])
            return [Answer(*row) for row in rows]

    def drift(self, version: Version) -> list[str]:
        return drift.evidence(self.recent(version), usual_for(version))

    def claim_alert(self, version: Version) -> bool:
        """For a version that drifts. True if that is news: the first time, or after a long while without."""
        self.extend_alert(version)
        with self._writing() as database:
            return bool(
                database.execute(
                    "INSERT OR IGNORE INTO alerts SELECT ?, max(id) FROM answers", [version.commit]
                ).rowcount
            )

    def extend_alert(self, version: Version) -> None:
        """Note that it still drifts, or else that an earlier drift is over."""
        with self._writing() as database:
            database.execute(
                "DELETE FROM alerts WHERE model = :model "
                "AND :quiet < (SELECT count(*) FROM answers WHERE model = :model AND id > last_answer)",
                {"model": version.commit, "quiet": QUIET},
            )
            database.execute(
                "UPDATE alerts SET last_answer = (SELECT max(id) FROM answers) WHERE model = ?", [version.commit]
            )

    def release_alert(self, version: Version) -> None:
        """For a message that could not be sent."""
        with self._writing() as database:
            database.execute("DELETE FROM alerts WHERE model = ?", [version.commit])

    def drop(self, hashes: Collection[str]) -> None:
        if self.path.exists():
            with self._writing() as database:
                database.execute("PRAGMA secure_delete = ON")
                for table in _BY_PICTURE:
                    database.executemany(f"DELETE FROM {table} WHERE picture = ?", [[each[:16]] for each in hashes])

    @contextmanager
    def _writing(self) -> Iterator[sqlite3.Connection]:
        self.path.parent.mkdir(parents=True, exist_ok=True)
        with closing(sqlite3.connect(self.path, timeout=10)) as database:
            if self._format(database) < FORMAT:
                database.executescript(_TABLES)
            with database:
                yield database

    def _format(self, database: sqlite3.Connection) -> int:
        if (found := int(database.execute("PRAGMA user_version").fetchone()[0])) > FORMAT:
            raise UserError(f"{self.path} has format {found}: upgrade Vendimia to read it.")
        return found


def _counted_as(database: sqlite3.Connection, version: Version, pictures: Sequence[str]) -> Iterator[str]:
    """For each picture, the near-identical one that this version answered lately, or else the picture itself.

    The first of a kind stays the one to compare with, so that a slowly changing scene does not count once for ever.
    """
    query = "SELECT picture, sketch FROM answers JOIN sketches USING (picture) WHERE model = ? ORDER BY answers.id DESC"
    recent = dict(database.execute(f"{query} LIMIT ?", [version.commit, max(drift.WINDOWS)]))
    firsts, numbers = list(recent), numbers_of(b"".join(recent.values()))
    for picture in pictures:
        stored = database.execute("SELECT sketch FROM sketches WHERE picture = ?", [picture]).fetchone()
        if not stored:
            yield picture
        elif (row := near_copy(sketch := numbers_of(stored[0])[0], numbers)) is not None:
            yield firsts[row]
        else:
            firsts.append(picture)
            numbers = np.vstack([numbers, sketch])
            yield picture


def usual_for(version: Version) -> list[Profile]:
    """Release 0.1.0 recorded only the share of unsure pictures, which bounds that of the unfamiliar ones."""
    if "usual" in version.record:
        return [Profile(**each) for each in version.record["usual"]]
    validation = version.record.get("metrics", {}).get("val")
    return [Profile(validation["pictures"], validation["unsure"], 0.0, {})] if validation else []
