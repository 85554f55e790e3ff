"""A month of the simulated year, on drawn pictures. tests/drills/test_year.py has all of it."""

from tests import bench, year


def test_a_month_of_growth_and_mishaps_never_leaves_users_worse_off(tmp_path):
    pictures, junk = year.drawn(tmp_path, 100)
    options = ["--only", "tiny", *bench.sets(*bench.TINY)]
    nights = list(year.Year(pictures, junk, tmp_path, options, seed=1).play(30, one_in=4))
    assert len({night.mishap for night in nights if night.was_held} - {""}) >= 3
    year.check(nights)
