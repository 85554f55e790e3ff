"""The review page, served by the real command and driven in a real browser."""

import re
import shutil
import threading

import httpx
import pytest
from playwright.sync_api import expect

from tests import bench, heaps
from vendimia.data import feedback, forgotten
from vendimia.data.records import NONE
from vendimia.labelling.sitting import Answer, Sitting
from vendimia.layout import Workspace
from vendimia.workspace import labels
from vendimia.workspace.registry import Registry


@pytest.fixture
def server(named):
    with bench.serving(named, "review", "colours") as server:
        yield server


@pytest.fixture
def tab(browser):
    """Opens the page. No tab may meet a script error, or ask another host for anything."""
    faults, context = [], browser.new_context()
    context.clock.install()

    def open_tab(url, width=1200, height=760):
        page = context.new_page()
        page.set_viewport_size({"width": width, "height": height})
        page.on("pageerror", faults.append)
        page.on("request", lambda request: request.url.startswith((url, "data:")) or faults.append(request.url))
        page.goto(url)
        ready(page)
        return page

    yield open_tab
    context.close()
    assert faults == []


def ready(page):
    """Every picture on the screen can be accepted."""
    expect(page.locator("#tiles:not(.stale) .tile").first).to_be_visible()
    expect(page.locator("#accept span")).to_have_text(f"Accept {page.locator('.tile:not(.done, .skipped)').count()}")


def names(page):
    return page.locator(".tile img").evaluate_all("images => images.map(image => image.alt)")


def press(page, *keys):
    """Slowly enough to be neither a word nor a double press."""
    for key in keys:
        page.keyboard.press(key)
        page.clock.run_for(1100)


def stored(workspace):
    return {each.name: each.label for each in feedback.latest(labels.batches(workspace, "colours")).values()}


def test_by_keyboard_alone(named, server, tab):
    page = tab(server.url)
    expect(page.locator("#accuracy")).to_have_text("Unknown")
    shown = names(page)
    press(page, "3", "n", "s", "Shift+ArrowRight", "/")
    page.keyboard.type("<b>Tín</b>")
    press(page, "Enter")
    expect(page.locator(".tile.done .label")).to_have_text(["✓ Red", "✓ none", *["✓ <b>Tín</b>"] * 2])
    assert stored(named) == {shown[0]: "Red", shown[1]: NONE, shown[3]: "<b>Tín</b>", shown[4]: "<b>Tín</b>"}
    expect(page.locator("#classes span")).to_have_text(["Blue", "Green", "Red", "<b>Tín</b>"])

    press(page, "u", "u", "u", "u")
    expect(page.locator("#undo")).to_be_disabled()
    expect(page.locator("#saved")).to_have_text("Undone.")
    assert stored(named) == {}
    ready(page)
    press(page, "z")
    expect(page.locator("#zoom > img")).to_have_js_property("naturalWidth", 48)
    press(page, "Enter")  # closes the zoom, and accepts nothing
    expect(page.locator("#zoom")).to_be_hidden()
    press(page, "Enter")
    expect(page.locator("#labelled")).to_have_text(str(len(shown)))
    assert stored(named) == {name: heaps.truth(name) for name in shown}
    assert not set(shown) & set(names(page))
    expect(page.locator("#accuracy")).to_have_text(re.compile(r"(\d) of \1"))
    expect(page.locator("#nearest figcaption")).to_have_count(3)
    expect(page.locator("#nearest figcaption").first).to_have_text(heaps.truth(names(page)[0]))

    press(page, "c", "g", "r", "Enter")
    expect(page.locator("#title")).to_have_text("Guessed as Green")
    assert set(map(heaps.truth, names(page))) == {"Green"}


def test_to_the_last_picture_at_a_phones_width(named, server, tab):
    page = tab(server.url, 360, 740)
    assert page.evaluate("document.documentElement.scrollWidth") <= 360
    shown = names(page)
    page.locator(".tile img").nth(0).click()
    page.locator(".tile img").nth(2).click(modifiers=["Shift"])
    page.click("#skip")
    page.locator(".second").nth(3).click()
    expect(page.locator(".tile.done")).to_have_count(1)
    assert stored(named)[shown[3]] != heaps.truth(shown[3])
    expect(page.locator("#saved")).to_have_text(re.compile("Saved"))
    page.click("#undo")
    expect(page.locator("#saved")).to_have_text("Undone.")
    expect(page.locator(".tile.done")).to_have_count(0)

    sitting = Sitting(named, "colours")
    rest = [offer.entry for offer in sitting.guesses().queue(200)]
    sitting.save([Answer(hash=entry.hash, label=heaps.truth(entry.file)) for entry in rest])
    page.reload()
    expect(page.locator("#empty h3")).to_have_text("Only skipped pictures are left")
    page.click("#empty button")
    ready(page)
    assert sorted(names(page)) == sorted(shown[:3])
    page.click("#accept")
    expect(page.locator("#empty h3")).to_have_text("Every picture has a label")


def test_a_picture_that_was_never_shown_is_not_accepted(named, server, tab):
    page = tab(server.url)
    shown = names(page)
    page.route("**/pictures/small/*", lambda route: route.abort())
    page.reload()
    expect(page.locator(".tile")).to_have_count(len(shown))
    with page.expect_response("**/api/screen*"):
        press(page, "1", "a", "y", "Enter")
    expect(page.locator("#notice")).to_contain_text("has not appeared")
    assert stored(named) == {}


def test_a_correction_that_fails_waits_and_is_not_replaced_by_the_guess(named, server, tab):
    page = tab(server.url)
    shown = names(page)
    page.route("**/api/labels*", lambda route: route.fulfill(status=503, json={"error": "The disk is full."}))
    press(page, "3", "2", "n")
    expect(page.locator("#error")).to_contain_text("The disk is full.")
    expect(page.locator("#saved")).to_have_text("3 not saved yet.")
    press(page, "Enter")
    expect(page.locator("#saved")).to_have_text(f"{len(shown)} not saved yet.")
    assert (stored(named), page.locator(".tile.done").count()) == ({}, 0)
    page.unroute("**/api/labels*")
    expect(page.locator("#saved")).to_have_text(f"Saved {len(shown)}.")
    expect(page.locator("#error")).to_be_hidden()
    corrected = dict(zip(shown, ["Red", "Green", NONE], strict=False))
    assert stored(named) == {name: heaps.truth(name) for name in shown} | corrected


def test_two_tabs_do_not_undo_each_other(named, server, tab):
    first, second = tab(server.url), tab(server.url)
    shown = names(first)
    assert (names(second), heaps.truth(shown[0])) == (shown, "Blue")
    press(first, "3")
    expect(first.locator(".tile.done")).to_have_count(1)
    press(second, "Enter")
    expect(second.locator("#notice")).to_contain_text("1 picture had been labelled elsewhere, and keeps the label Red")
    assert stored(named) == {name: heaps.truth(name) for name in shown} | {shown[0]: "Red"}
    first.reload()
    expect(first.locator(".second", has_text="keep Red")).to_be_visible()
    press(first, "u")
    expect(first.locator("#saved")).to_have_text("Undone.")
    assert stored(named) == {name: heaps.truth(name) for name in shown[1:]}


def test_labels_wait_for_their_own_workspace_if_another_is_served_at_its_address(named, tab, tmp_path):
    other = Workspace.at(shutil.copytree(named.root, tmp_path / "other"))
    with bench.serving(named, "review", "colours") as server:
        page, port = tab(server.url), server.url.rstrip("/").rpartition(":")[2]
        shown = names(page)
    press(page, "2")
    expect(page.locator("#error")).to_contain_text("does not answer")
    with bench.serving(other, "review", "colours", port=port):
        expect(page.locator("#error")).to_contain_text("This address now serves")
        page.reload()
        ready(page)
    with bench.serving(named, "review", "colours", port=port):
        page.reload()
        ready(page)
    assert (stored(named), stored(other)) == ({shown[0]: "Green"}, {})


def test_a_step_that_arrives_again_is_not_stored_again_even_after_its_undo_or_a_run(named):
    sitting = Sitting(named, "colours")
    answers = [Answer(hash=sitting.guesses().queue(1)[0].entry.hash, label="red")]
    saved = sitting.save(answers, "a1")
    labels.seal(named)
    assert Sitting(named, "colours").save(answers, "a1") == saved
    for _ in range(2):
        assert sitting.undo("a1", {answers[0].hash: ""}) == {}
        assert sitting.save(answers, "a1") == saved
    assert (stored(named), len(labels.batches(named, "colours"))) == ({}, 2)


def test_a_picture_that_was_forgotten_since_it_was_shown_is_not_stored_and_the_others_are(named):
    sitting = Sitting(named, "colours")
    gone, kept = (each.entry.hash for each in sitting.guesses().queue(2))
    forgotten.add(named, [gone])
    assert sitting.save([Answer(hash=each, label="Red") for each in (gone, kept)]).labels == {kept: "Red"}
    assert not list(named.dataset("colours").feedback.rglob(gone))


def test_a_label_is_stored_in_the_names_of_its_time(named):
    named.params.write_text(named.params.read_text().replace("rename: {}", "rename: {Blue: Red, Red: Blue}"))
    sitting = Sitting(named, "colours")
    sitting.save([Answer(hash=sitting.guesses().queue(1)[0].entry.hash, label="Red")])
    assert [each.label for each in sitting.guesses().labelled] == ["Red"]


def test_an_undo_may_be_the_first_request_after_a_restart(named):
    before = Sitting(named, "colours")
    saved = before.save([Answer(hash=before.guesses().queue(1)[0].entry.hash, label="Red")])
    assert len(stored(named)) == 1
    undoing = threading.Thread(target=Sitting(named, "colours").undo, args=(saved.batch, {}), daemon=True)
    undoing.start()
    undoing.join(15)
    assert not undoing.is_alive()
    assert stored(named) == {}


def test_the_button_runs_the_pipeline_and_labels_given_meanwhile_wait_for_the_next_run(named, tab, prefect_api):
    with bench.serving(named, "review", "colours", PREFECT_API_URL=prefect_api) as server:
        page = tab(server.url)
        count = len(names(page))
        press(page, "Enter", "r")
        expect(page.locator("#run-state progress")).to_be_visible()
        bench.wait_for(lambda: list(named.dataset("colours").feedback.glob("*.dvc")))
        press(page, "y")
        expect(page.locator(".tile.done")).to_have_count(1)
        expect(page.locator("#run-state")).to_contain_text("v2.0.0 (heap) is the champion", timeout=240_000)
        assert f"and {count} labels" in named.dataset("colours").report.read_text()
        assert len(stored(named)) == count + 1
        named.params.write_text(named.params.read_text().replace("seed: 0", "seed: many"))
        press(page, "r")
        expect(page.locator("#run-state.failure")).to_contain_text("params.yaml: seed")
    bench.git(named, "checkout", "params.yaml")
    bench.run_here(named)
    assert Registry(named, "colours").champion.version == "v3.0.0"
    assert bench.git(named, "status", "--porcelain") == ""
    assert len(stored(named)) == count + 1


def test_it_refuses_other_hosts_other_origins_and_other_files(named, server):
    with httpx.Client(base_url=server.url, timeout=60, trust_env=False) as client:
        content = bench.wait_for(lambda: client.get("api/screen?count=1").json()["tiles"])[0]["hash"]
        given = [{"hash": content, "label": "Red"}]
        assert client.get(f"pictures/small/{content}").headers["content-type"] == "image/jpeg"
        assert client.get("", headers={"Host": "pictures.example"}).status_code == 403
        assert client.post("api/labels", json=given, headers={"Origin": "http://pictures.example"}).status_code == 403
        assert client.post("api/run", headers={"Origin": "null"}).status_code == 403
        for path in (f"pictures/small/{'0' * 64}", "pictures/small/..%2F..%2Fparams.yaml", "static/review.py"):
            assert client.get(path).status_code == 404
        assert client.post("api/labels", json=[{"hash": "../x", "label": "Red"}]).json()["labels"] == {}
        assert client.post("api/labels", json=[{"hash": content, "label": " "}]).status_code == 422
        assert client.post("api/labels", json=given * 20_000).status_code == 413
    assert stored(named) == {}
    port = server.url.rstrip("/").rpartition(":")[2]
    assert "--port" in bench.vendimia(named, "review", "colours", "--port", port, ok=False).stderr
