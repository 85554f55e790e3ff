from tests.rounds import STEPS, Rounds


def test_no_label_version_or_file_is_lost_or_invented(workspace, tmp_path):
    """The seed is one that takes every kind of step, and has both clones register the same number."""
    rounds = Rounds(workspace, tmp_path, seed=1491)
    rounds.play(30)
    assert set(rounds.played) == set(STEPS)
