import pytest

from tests.rounds import Rounds


@pytest.mark.parametrize("seed", range(100, 103))
def test_no_label_version_or_file_is_lost_or_invented(workspace, tmp_path, seed):
    Rounds(workspace, tmp_path, seed).play(100)
