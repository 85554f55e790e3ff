"""The simulated year with `quick`, whose weights are downloaded. `make bench` plays it on real pictures."""

from tests import year


def test_a_year_of_growth_and_mishaps_never_leaves_users_worse_off(tmp_path, monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "0")
    year.check(list(year.Year(*year.drawn(tmp_path, 500), tmp_path, ["--preset", "quick"]).play(365)))
