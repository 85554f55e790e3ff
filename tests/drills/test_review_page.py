"""Long random sittings at the review page, by mouse, touch and keys, through reloads, outages and kills."""

import pytest

from tests.bench import ROOT
from tests.web.conftest import browser  # noqa: F401 (a fixture)
from tests.web.line import Line
from tests.web.person import DESKTOP, PHONE, SMALL, Person

SEEDS, ACTS = 30, 120
# Each is a module of the page, a piece of it, and what takes that piece's place.
BREAKAGES = {
    "a crossed picture keeps the cursor": ("pointer", "REST_MS = 200", "REST_MS = 0"),
    "the selection beats the zoom": ("state", "if (state.isZoomed) return [state.cursor];", ""),
    "a double click acts twice": ("doubles", "DOUBLE_MS = 500", "DOUBLE_MS = 0"),
    "a word's first key stands": ("typing", "typed[0].takeBack?.();", ""),
    "a step that fails is dropped": ("outbox", "if (error.isFinal) return", "return"),
    "steps do not outlive the tab": ("outbox", "localStorage.setItem", "sessionStorage.setItem"),
}


@pytest.mark.parametrize("seed", range(SEEDS))
def test_the_stored_labels_are_those_that_were_meant(named, browser, seed):  # noqa: F811
    size = (DESKTOP, SMALL, PHONE)[seed % 3]
    with Line(named, "colours") as line, Person(browser, line, seed, size) as person:
        person.play(ACTS)
    mishaps = {act: person.done.count(act) for act in ("reload", "close_tab", "outage", "kill_server", "overtaken")}
    print({"acts": len(person.done), **person.given, **mishaps})


@pytest.mark.parametrize("breakage", BREAKAGES)
def test_a_sitting_finds_out_a_broken_page(named, browser, breakage):  # noqa: F811
    module, piece, replacement = BREAKAGES[breakage]
    source = (ROOT / f"vendimia/web/review_page/{module}.js").read_text()
    assert piece in source
    with Line(named, "colours") as line, Person(browser, line, seed=0) as person:
        broken = source.replace(piece, replacement)
        person.context.route(
            f"**/{module}.js", lambda route: route.fulfill(body=broken, content_type="text/javascript")
        )
        person.reload()
        with pytest.raises(AssertionError) as caught:
            person.play(3 * ACTS)
    print(f"{breakage}: found at act {len(person.done)}: {str(caught.value).splitlines()[0]}")
