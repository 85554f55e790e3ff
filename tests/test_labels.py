"""A label is text, whatever it looks like and whatever the locale."""

import json
import re
import shutil
import sys

import pytest

from tests import bench
from tests.bench import command, rows, vendimia
from vendimia.layout import Workspace
from vendimia.stages import run_stage

ASCII = {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
NAMES = {"healthy": "0", "mildew": "308", "rot": "pudrición"}


@pytest.fixture(scope="module")
def renamed(tmp_path_factory, leaves):
    folder = tmp_path_factory.mktemp("renamed")
    for old, new in NAMES.items():
        shutil.copytree(leaves / old, folder / "source" / new)
    workspace = Workspace(folder / "viña")
    bench.run_here(workspace, *bench.TINY, source=str(folder / "source"), name="leaves", only="tiny")
    return workspace


def test_classes_named_like_numbers_get_their_report(renamed):
    run_stage(renamed, "report", "leaves")
    assert set(NAMES.values()) <= set(re.findall(r">\d\. ([^<>]+)</th>", renamed.dataset("leaves").report.read_text()))
    assert list(json.loads(renamed.dataset("leaves").metrics.read_bytes())["test"]["recall"]) == list(NAMES.values())


def test_commands_speak_utf8_in_an_ascii_locale(renamed, leaves, tmp_path):
    (heap := tmp_path / "montón").mkdir()
    picture = shutil.copy(leaves / "rot/leaf-0000.jpg", heap / "señal.jpg")
    [row] = rows(vendimia(renamed, "predict", "leaves", heap, **ASCII).stdout)
    assert (row["file"], row["label"]) == (str(picture), "pudrición")
    assert {row["label"] for row in rows(vendimia(renamed, "manifest", "leaves", **ASCII).stdout)} == {*NAMES.values()}
    [version] = json.loads(vendimia(renamed, "models", "leaves", "--json", **ASCII).stdout)
    assert version["classes"] == list(NAMES.values())


def test_sort_names_a_folder_in_utf8_in_an_ascii_locale(renamed, leaves, tmp_path, prefect_api):
    (tmp_path / "heap").mkdir()
    shutil.copy(leaves / "rot/leaf-0000.jpg", tmp_path / "heap/señal.jpg")
    vendimia(renamed, "sort", "leaves", tmp_path / "heap", tmp_path / "sorted", PREFECT_API_URL=prefect_api, **ASCII)
    assert (tmp_path / "sorted/pudrición/señal.jpg").read_bytes() == (tmp_path / "heap/señal.jpg").read_bytes()


def test_a_host_program_in_an_ascii_locale_predicts(renamed, leaves):
    script = "import sys, vendimia; print(ascii(vendimia.load('leaves', sys.argv[1]).predict(sys.argv[2])[0].label))"
    done = command(sys.executable, "-c", script, renamed.root, leaves / "rot/leaf-0000.jpg", **ASCII)
    assert done.stdout.strip() == ascii("pudrición")
