"""What the log of answers counts as one picture."""

import hashlib
import io
import sqlite3
import time
from contextlib import closing

import pytest
from PIL import Image

from vendimia.data.synthetic import draw_leaf
from vendimia.errors import UserError
from vendimia.evaluation.drift import Answer
from vendimia.images.decode import decode
from vendimia.images.preprocess import pad
from vendimia.images.sketch import sketch_of
from vendimia.layout import Workspace
from vendimia.watching.answers import AnswerLog
from vendimia.workspace.registry import Version

FIRST, SECOND = Version("v1.0.0", "one", 1), Version("v2.0.0", "two", 2)
STRANGE = Answer("rot", 0.5, True)
FORMAT_1 = """
CREATE TABLE answers (id INTEGER PRIMARY KEY AUTOINCREMENT, time REAL, model TEXT, picture TEXT, label TEXT,
    confidence REAL, unfamiliar INTEGER, UNIQUE (model, picture));
CREATE INDEX recent ON answers (model, id);
CREATE TABLE alerts (model TEXT PRIMARY KEY, last_answer INTEGER);
PRAGMA user_version = 1;
"""


@pytest.fixture
def log(tmp_path):
    return AnswerLog(Workspace.at(tmp_path), "leaves")


def add(log, images, kind="PNG", **options):
    """Logs each picture as it is after saving, and returns the answers."""
    sketches = {}
    for image in images:
        image.save(file := io.BytesIO(), kind, **options)
        sketches[hashlib.sha256(file.getvalue()).hexdigest()] = sketch_of(pad(decode(file.getvalue()), 64))
    log.add(FIRST, answers := [(content, STRANGE) for content in sketches], sketches)
    return answers


def test_copies_in_any_format_quality_and_size_count_once_also_for_a_model_that_decodes_none(log):
    leaf = draw_leaf("rot", 1, 256)
    answers = add(log, [leaf.resize((side, side)) for side in (100, 256, 600)])
    for kind in ("JPEG", "WEBP"):
        for quality in range(30, 100, 10):
            answers += add(log, [leaf], kind, quality=quality)
    log.add(SECOND, answers)
    assert (len(answers), len(log.recent(FIRST)), len(log.recent(SECOND))) == (17, 1, 1)


@pytest.mark.parametrize("brightness", [1, 0.3])
def test_other_pictures_of_one_class_each_count(log, brightness):
    add(log, [draw_leaf("rot", seed).point(lambda level: level * brightness) for seed in range(50)])
    assert len(log.recent(FIRST)) >= 48


def test_a_scene_that_changes_slowly_counts_again_and_again(log):
    for step in range(41):
        add(log, [Image.blend(draw_leaf("rot", 1), Image.new("RGB", draw_leaf("rot", 1).size, "blue"), step / 40)])
    assert 5 < len(log.recent(FIRST)) < 35


def test_a_forgotten_picture_leaves_no_sketch(log):
    [(content, _)] = add(log, [draw_leaf("rot", 1)])
    assert (sketch := sketch_of(pad(draw_leaf("rot", 1), 64))) in log.path.read_bytes()
    log.drop([content])
    assert not [part for part in (sketch, content[:16].encode()) if part in log.path.read_bytes()]


def test_a_log_of_format_1_keeps_its_answers_and_alerts_and_a_later_format_is_refused(log):
    log.path.parent.mkdir(parents=True)
    with closing(sqlite3.connect(log.path, isolation_level=None)) as database:
        database.executescript(f"{FORMAT_1} INSERT INTO alerts VALUES ('one', 1);")
        database.execute("INSERT INTO answers VALUES (1, ?, 'one', 'ab', 'healthy', 1, 0)", [time.time()])
        assert log.recent(FIRST) == [Answer("healthy", 1, False)]
        add(log, [draw_leaf("rot", 1)])
        assert (log.recent(FIRST), log.claim_alert(FIRST)) == ([STRANGE, Answer("healthy", 1, False)], False)
        database.execute("PRAGMA user_version = 3")
    with pytest.raises(UserError, match="upgrade Vendimia"):
        log.recent(FIRST)
