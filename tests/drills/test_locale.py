from tests import bench
from vendimia.data.synthetic import draw_set
from vendimia.layout import Workspace


def test_a_whole_run_takes_accented_names_in_an_ascii_locale(tmp_path):
    draw_set(tmp_path / "montón", {"0": 14, "pudrición": 14})
    workspace = Workspace(tmp_path / "viña")
    words = ("run", tmp_path / "montón", "--name", "leaves", "--only", "tiny", *bench.sets(*bench.TINY))
    bench.vendimia(workspace, *words, LC_ALL="C", PYTHONUTF8="0", PYTHONCOERCECLOCALE="0")
    assert bench.versions(workspace)[0]["classes"] == ["0", "pudrición"]
    assert "pudrición" in workspace.dataset("leaves").report.read_text()
