import io
import threading
from pathlib import Path

from vendimia.evaluation.metrics import Outcome
from vendimia.tables import read_rows, write_rows


def test_no_arrow_thread_touches_a_python_file(tmp_path, monkeypatch):
    """One that did could still hold its bytes as the interpreter exits, which aborts the process."""
    rows = [Outcome(hash="a", group="007", split="val", label="0", predicted="1e3")]
    threads = set()

    class Watched(io.FileIO):
        def read(self, size=-1):
            threads.add(threading.get_ident())
            return super().read(size)

        def write(self, data):
            threads.add(threading.get_ident())
            return super().write(data)

    with monkeypatch.context() as patch:
        patch.setattr(Path, "open", lambda path, mode: Watched(path, mode))
        write_rows(tmp_path / "rows.parquet", rows)
        assert read_rows(tmp_path / "rows.parquet", Outcome) == rows
    assert threads == {threading.get_ident()}
