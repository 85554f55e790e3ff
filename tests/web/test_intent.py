"""A label goes to the picture that the person meant, and none is lost in an outage. The page is behind a proxy.

The tests share one server, and each person starts from the labels that are stored by then.
"""

import shutil
from functools import partial

import pytest
from playwright.sync_api import expect

from tests.web.line import DEAF, DOWN, Line
from tests.web.person import PHONE, Person
from vendimia.layout import Workspace


@pytest.fixture(scope="module")
def line(colours, tmp_path_factory):
    workspace = Workspace.at(shutil.copytree(colours.root, tmp_path_factory.mktemp("intent") / "ws"))
    with Line(workspace, "colours") as line:
        yield line


@pytest.fixture
def person(browser, line):
    with Person(browser, line, seed=0) as person:
        yield person


def test_a_button_labels_the_picture_that_was_pointed_at_and_not_one_on_the_way(person):
    person.do(partial(person.point, 1), partial(person.class_button, by_touch=False, twice=False))
    person.check_store()


def test_a_tap_on_a_corner_chooses_that_picture(person):
    person.do(partial(person.tap_corner, 2))
    expect(person.page.locator("#zoom")).to_be_hidden()
    person.do(partial(person.class_button, by_touch=True, twice=False))
    person.check_store()


def test_a_key_labels_the_zoomed_picture_and_not_the_selection(person):
    person.do(partial(person.click_picture, 0), partial(person.point, 3), partial(person.zoom, by_key=True))
    expect(person.page.locator("#zoom > img")).to_have_attribute("alt", *person.names([3]))
    person.do(person.number_key)
    person.check_store()


def test_a_word_gives_no_label_and_starts_no_run(person):
    person.do(*(partial(person.type_word, word) for word in ("paper", "eel", "rust")))
    person.check_store()


def test_a_double_tap_and_accepting_a_selection_each_give_one_label(person):
    person.do(*(partial(person.class_button, by_touch=by_touch, twice=True) for by_touch in (True, False)))
    person.do(partial(person.click_picture, person.acceptable(person.screen.open())[0]), person.accept)
    person.check_store()
    assert person.given["labels"] == 3


def test_a_new_class_leaves_the_number_keys_as_they_were(person):
    person.do(partial(person.search, "Amber"), person.check_store, person.reload)
    expect(person.page.locator("#classes span")).to_have_text(["Blue", "Green", "Red", "Amber"])
    person.do(partial(person.number_key, "Red"))
    person.check_store()


def test_three_labels_in_an_outage_are_counted_and_saved_by_trying_again(person):
    before, footer = person.stored(), person.page.locator("#saved")
    person.do(partial(person.outage, DOWN), *[person.number_key] * 3)
    expect(footer).to_have_text("3 not saved yet.")
    assert person.stored() == before
    person.reconnect()
    person.page.get_by_role("button", name="Try again").click()  # the clock stands, so the page does not try by itself
    expect(footer).to_have_text("Saved 3.")
    assert person.stored() == (person.labels, person.skipped)


def test_an_undo_of_a_label_that_was_changed_elsewhere_says_so(person):
    person.do(person.overtaken)
    expect(person.page.locator("#saved")).to_have_text("1 label not undone.")
    person.check_store()


def test_labels_outlive_lost_replies_and_the_tab(person):
    person.do(partial(person.outage, DEAF), person.number_key, person.skip, person.number_key, person.undo)
    person.do(person.close_tab)
    person.check_store()


def test_a_random_sitting_on_a_phone(browser, line):
    with Person(browser, line, seed=2, size=PHONE) as person:
        person.play(30)
    assert min(person.given[each] for each in ("labels", "labels in an outage", "doubles", "undos")) > 0
