"""A bounded log of the answers that `serve` and `sort` gave. It holds no picture and no file name."""

import sqlite3
import time
from collections.abc import Collection, Iterable, Iterator
from contextlib import closing, contextmanager

from vendimia.evaluation import drift
from vendimia.evaluation.drift import Answer, Profile
from vendimia.layout import Workspace
from vendimia.workspace.registry import Version

KEPT, MAX_DAYS = 10_000, 30
QUIET = 2000  # answers without drift, after which it is news again
FORMAT = 1
_TABLES = f"""
CREATE TABLE IF NOT EXISTS answers (
    id INTEGER PRIMARY KEY AUTOINCREMENT, time REAL, model TEXT, picture TEXT, label TEXT, confidence REAL,
    unfamiliar INTEGER, UNIQUE (model, picture));
CREATE INDEX IF NOT EXISTS recent ON answers (model, id);
CREATE TABLE IF NOT EXISTS alerts (model TEXT PRIMARY KEY, last_answer INTEGER);
PRAGMA user_version = {FORMAT};
"""


class AnswerLog:
    def __init__(self, workspace: Workspace, name: str) -> None:
        self.path = workspace.state / "answers" / f"{name}.sqlite"

    def add(self, version: Version, answers: Iterable[tuple[str, Answer]]) -> None:
        """By each picture's hash, so that one that is sent again counts once."""
        rows = [(time.time(), version.commit, content[:16], *answer) for content, answer in answers]
        with self._writing() as database:
            database.executemany("INSERT OR REPLACE INTO answers VALUES (NULL, ?, ?, ?, ?, ?, ?)", rows)
            database.execute(
                "DELETE FROM answers WHERE id <= (SELECT id FROM answers ORDER BY id DESC LIMIT 1 OFFSET ?)", [KEPT]
            )

    def recent(self, version: Version) -> list[Answer]:
        """The newest first."""
        if not self.path.exists():
            return []
        query = (
            "SELECT label, confidence, unfamiliar FROM answers WHERE model = ? AND time > ? ORDER BY id DESC LIMIT ?"
        )
        with closing(sqlite3.connect(self.path, timeout=10)) as database:
            if not database.execute("PRAGMA user_version").fetchone()[0]:  # it is just being made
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
                database.executemany("DELETE FROM answers WHERE picture = ?", [[content[:16]] for content in hashes])

    @contextmanager
    def _writing(self) -> Iterator[sqlite3.Connection]:
        self.path.parent.mkdir(parents=True, exist_ok=True)
        with closing(sqlite3.connect(self.path, timeout=10)) as database:
            if not database.execute("PRAGMA user_version").fetchone()[0]:
                database.executescript(_TABLES)
            with database:
                yield database


def usual_for(version: Version) -> list[Profile]:
    """Release 0.1.0 recorded only the share of unsure pictures, which bounds that of the unfamiliar ones."""
    if "usual" in version.record:
        return [Profile(**each) for each in version.record["usual"]]
    validation = version.record.get("metrics", {}).get("val")
    return [Profile(validation["pictures"], validation["unsure"], 0.0, {})] if validation else []
