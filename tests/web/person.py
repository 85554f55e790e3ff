"""A simulated person at the review page, who keeps their own account of the labels that they mean to give.

They read from the page only what anybody sees there: the pictures, their guesses, and the classes' keys. Which pictures
they mean follows from what they have pointed at, selected or zoomed, never from the page. The browser's clock moves
only when they pause, so a busy machine does not turn a sweep of the mouse into a rest, nor a word into commands.
"""

import copy
import math
import random
import re
import time
from collections import Counter
from dataclasses import dataclass, field
from functools import partial

import httpx
from playwright.sync_api import expect

from tests.web.line import DEAF, DOWN, UP
from vendimia.data import feedback
from vendimia.data.records import NONE
from vendimia.workspace import labels
from vendimia.workspace.notes import read_notes

DESKTOP, SMALL, PHONE = (1200, 760), (900, 700), (390, 780)
NEW_CLASSES = ("Amber", "Cyan", "7up", "Ochre")
WORDS = ("paper", "yes", "sun", "rust", "none", "eel", "zebra", "cardboard", "queue", "Nurse")
TILES = """figures => figures.map(figure => ({
    name: figure.querySelector("img").alt, guess: figure.title, second: figure.querySelector(".second").title,
    is_suspect: figure.querySelector(".label").textContent === "Check"}))"""
OUTLINED = (
    """images => images.filter(image => getComputedStyle(image).outlineStyle === "solid").map(image => image.alt)"""
)


@dataclass
class Screen:
    """What the person has before them. Pictures are known by their places."""

    tiles: list
    answered: set = field(default_factory=set)
    cursor: int = 0
    selected: list = field(default_factory=list)
    is_zoomed: bool = False

    def meant(self):
        return [self.cursor] if self.is_zoomed or not self.selected else list(self.selected)

    def open(self):
        return [place for place in range(len(self.tiles)) if place not in self.answered]


class Person:
    def __init__(self, browser, line, seed, size=DESKTOP):
        self.line, self.workspace, self.name, self.random = line, line.workspace, line.name, random.Random(seed)
        self.width, self.height = size
        self.context = browser.new_context(viewport={"width": self.width, "height": self.height}, has_touch=True)
        self.context.clock.install(time=0)
        self.context.clock.pause_at(1000)
        self.labels, self.skipped = self.stored()
        self.keys = {}  # the number key of each class, as they first saw it
        self.steps = []  # those that they may undo, each with the labels, the skips and the screen before it
        self.done, self.given, self.faults, self.is_killed = [], Counter(), [], False
        self.open_tab()

    def __enter__(self):
        return self

    def __exit__(self, *error):
        self.context.close()
        self.reconnect()

    # Playing

    def play(self, count):
        """Act at random, and check the store now and then and at the end."""
        weights = {
            **{self.point: 5, self.click_picture: 5, self.tap_corner: 2, self.arrow: 4, self.zoom: 3, self.fidget: 2},
            **{self.select_by_key: 2, self.number_key: 5, self.class_button: 6, self.guess_key: 3, self.search: 2},
            **{self.second_button: 2, self.glance_and_key: 2, self.quick_keys: 1, self.skip: 2, self.accept: 2},
            **{self.undo: 4, self.type_word: 3, self.type_class: 1, self.add_class: 1, self.reload: 1.5},
            **{self.close_tab: 1, self.outage: 2.5, self.recover: 3, self.kill_server: 0.3, self.overtaken: 1},
            self.select_and_zoom_another: 2,
        }
        for _ in range(count):
            if self.screen.tiles:
                self.do(*self.random.choices(list(weights), list(weights.values())))
        self.recover()

    def do(self, *acts):
        for act in acts:
            self.done.append(getattr(act, "func", act).__name__)
            act()
            self.pause(1100)
            if self.screen.tiles:
                self.check_outline()

    def check_outline(self):
        outlined = self.page.locator(".tile img").evaluate_all(OUTLINED)
        assert sorted(outlined) == sorted(self.names(self.screen.meant())), self.done[-8:]

    def check_store(self):
        """Once the page has had time to save, the store holds what was meant, and no run was asked for."""
        deadline, is_saving = time.monotonic() + 20, re.compile("Saving|not saved yet")
        while time.monotonic() < deadline:
            self.pause(2000)
            if not is_saving.search(self.page.inner_text("#saved")) and self.stored() == (self.labels, self.skipped):
                break
            time.sleep(0.05)
        assert self.stored() == (self.labels, self.skipped), f"the store differs after {self.done[-8:]}"
        assert (self.line.runs, self.faults) == (0, [])
        self.given["checks"] += 1

    def stored(self):
        """The labels by file name, and how many pictures are skipped."""
        latest = feedback.latest(labels.batches(self.workspace, self.name))
        return {each.name: each.label for each in latest.values()}, len(read_notes(self.workspace, self.name).skipped)

    # Eyes and hands

    @property
    def is_online(self):
        return self.line.state == UP and not self.is_killed

    def names(self, places):
        return [self.screen.tiles[place]["name"] for place in places]

    def pause(self, milliseconds):
        self.context.clock.run_for(milliseconds)

    def press(self, key):
        self.page.keyboard.press(key)

    def type(self, text, slowest=300):
        for character in text:
            self.page.keyboard.type(character)
            self.pause(self.random.randint(60, slowest))

    def look(self):
        """Take in a new screenful."""
        expect(self.page.locator("#tiles:not(.stale) .tile, #empty:visible").first).to_be_visible()
        self.screen = Screen(self.page.locator(".tile").evaluate_all(TILES))
        count = len(self.acceptable(self.screen.open()))
        expect(self.page.locator("#accept span")).to_have_text(f"Accept {count}" if count else "Next")
        self.page.wait_for_function("[...document.querySelectorAll('.tile img')].every(image => image.naturalWidth)")
        for key, name in enumerate(self.page.locator("#classes span").all_text_contents(), 1):
            if name:
                self.keys.setdefault(name, str(key))

    def spot(self, selector, across=None, down=None):
        """A point in an element, by shares of its width and height."""
        box = self.page.locator(selector).bounding_box()
        across, down = across or self.random.uniform(0.2, 0.6), down or self.random.uniform(0.4, 0.8)
        return box["x"] + across * box["width"], box["y"] + down * box["height"]

    def picture(self, place):
        return f".tile:nth-child({place + 1}) img"

    def any_place(self, given=None):
        return self.random.randrange(len(self.screen.tiles)) if given is None else given

    def move_mouse(self, end):
        """In a straight line, over whatever lies between."""
        start = self.mouse if self.mouse and math.dist(self.mouse, end) > 60 else (5, 5)
        hops = min(8, int(math.dist(start, end) / 30))
        for hop in range(hops + 1):
            self.page.mouse.move(*(a + (b - a) * hop / hops for a, b in zip(start, end, strict=True)))
            if hop < hops:
                self.pause(40)
        self.mouse = end

    def hit(self, selector, *, twice=None, by_touch=None):
        """Click or tap something, now and then twice by mistake."""
        spot = self.spot(selector)
        by_touch = self.random.random() < 0.5 if by_touch is None else by_touch
        twice = self.random.random() < 0.3 if twice is None else twice
        if not by_touch:
            self.move_mouse(spot)
        for count in range(1, 2 + twice):
            if count == 2:
                self.pause(self.random.randint(40, 350))
                self.given["doubles"] += 1
            if by_touch:
                self.page.touchscreen.tap(*spot)
            else:
                self.page.mouse.down(click_count=count)
                self.page.mouse.up(click_count=count)

    def press_or_hit(self, key, selector):
        if self.screen.is_zoomed or self.random.random() < 0.5:
            self.press(key)
        else:
            self.hit(selector)

    # Their account

    def acceptable(self, places):
        tiles = self.screen.tiles
        return [p for p in places if p in self.screen.open() and tiles[p]["guess"] and not tiles[p]["is_suspect"]]

    def mean(self, answers, *, goes_on=False):
        """They have given these labels, by place. None is a skip."""
        screen = self.screen
        if answers:
            before = Screen(screen.tiles, copy.copy(screen.answered), cursor=next(iter(answers)))
            self.steps = [*self.steps[-9:], (dict(self.labels), self.skipped, before)]
            given = {screen.tiles[place]["name"]: label for place, label in answers.items() if label}
            self.labels, self.skipped = self.labels | given, self.skipped + len(answers) - len(given)
            self.given["labels" if self.is_online else "labels in an outage"] += len(given)
            screen.answered |= answers.keys()
            screen.cursor = next((place for place in screen.open() if place >= screen.cursor), screen.cursor)
            is_used = not screen.is_zoomed and answers.keys() & screen.selected
            screen.selected = [] if is_used else [place for place in screen.selected if place not in answers]
            self.forget_unused_classes()
        if goes_on or (answers and not screen.open()):
            expect(self.page.locator("#tiles")).not_to_have_class("stale")
            if self.is_online:
                self.look()
                self.screen.is_zoomed = screen.is_zoomed and bool(self.screen.tiles)

    def mean_label(self, label):
        self.mean(dict.fromkeys(self.screen.meant(), label))

    def forget_unused_classes(self):
        for name in set(NEW_CLASSES) - set(self.labels.values()):
            self.keys.pop(name, None)

    def toggle(self, place):
        self.screen.cursor = place
        (self.screen.selected.remove if place in self.screen.selected else self.screen.selected.append)(place)

    # Choosing pictures

    def unzoom(self):
        if self.screen.is_zoomed:
            if key := self.random.choice(["Escape", "Enter", "z", None]):
                self.press(key)
            else:
                self.hit("#zoom .dismiss")
            self.screen.is_zoomed = False
            self.pause(1100)

    def point(self, place=None):
        self.unzoom()
        self.screen.cursor = self.any_place(place)
        self.move_mouse(self.spot(self.picture(self.screen.cursor)))

    def click_picture(self, place=None):
        self.unzoom()
        self.hit(self.picture(place := self.any_place(place)), twice=False)
        self.toggle(place)

    def tap_corner(self, place=None):
        """The zoom's button is there on the current picture, and on no other."""
        self.unzoom()
        self.page.touchscreen.tap(*self.spot(self.picture(place := self.any_place(place)), 0.86, 0.12))
        if place == self.screen.cursor:
            self.screen.is_zoomed = True
        else:
            self.toggle(place)

    def arrow(self):
        screen, (key, step) = self.screen, self.random.choice([("ArrowRight", 1), ("ArrowRight", 1), ("ArrowLeft", -1)])
        ends = screen.cursor, max(0, min(screen.cursor + step, len(screen.tiles) - 1))
        extend = not screen.is_zoomed and self.random.random() < 0.25
        self.press(f"Shift+{key}" if extend else key)
        screen.cursor = ends[1]
        if extend:
            screen.selected = list(dict.fromkeys([*screen.selected, *ends]))

    def select_by_key(self):
        self.unzoom()
        self.press(key := self.random.choice(["Space", "Space", "Escape", "Escape", "a"]))
        if key == "Space":
            self.toggle(self.screen.cursor)
        else:
            self.screen.selected = list(dict.fromkeys(self.screen.selected + self.screen.open())) if key == "a" else []

    def zoom(self, *, by_key=False):
        self.unzoom()
        if by_key or self.random.random() < 0.5:
            self.press("z")
        else:
            self.screen.cursor = self.any_place()
            self.hit(self.picture(self.screen.cursor), twice=True, by_touch=False)
        self.screen.is_zoomed = True

    def select_and_zoom_another(self):
        self.do(self.click_picture, self.point, partial(self.zoom, by_key=True))

    def fidget(self):
        """Nudge the mouse, or sweep it over the pictures and off them. Neither means anything."""
        if self.mouse and self.random.random() < 0.5:
            self.page.mouse.move(self.mouse[0] + 2, self.mouse[1] - 2)
        else:
            self.move_mouse((self.width - 2, self.random.randrange(100, self.height - 200)))

    # Answering

    def any_class(self):
        return self.random.choice(sorted(self.keys))

    def number_key(self, label=None):
        label = label or self.random.choice([*sorted(self.keys), NONE])
        self.press(self.keys.get(label) or self.random.choice("n0"))
        self.mean_label(label)

    def glance_and_key(self):
        """With one hand on the mouse, which does not stop."""
        self.point()
        self.number_key()

    def quick_keys(self):
        for _ in range(3):
            if self.screen.tiles:
                self.number_key(self.random.choice(["Red", "Green", "Blue"]))
                self.pause(80)

    def class_button(self, **how):
        self.unzoom()
        label = NONE if self.width == PHONE[0] or self.random.random() < 0.3 else self.any_class()
        self.hit("#none" if label == NONE else f"#classes button:has(span:text-is('{label}'))", **how)
        self.mean_label(label)

    def guess_key(self):
        key, which = self.random.choice([("y", "guess"), ("e", "second")])
        self.press(key)
        self.mean({place: label for place in self.screen.meant() if (label := self.screen.tiles[place][which])})

    def second_button(self):
        self.unzoom()
        if places := [place for place in self.screen.open() if self.screen.tiles[place]["second"]]:
            self.screen.cursor = place = self.random.choice(places)
            button = f".tile:nth-child({place + 1}) .second"  # in a low window, it may be behind the footer
            self.page.locator(button).evaluate("button => button.scrollIntoView({block: 'nearest'})")
            self.hit(button)
            self.mean({place: self.screen.tiles[place]["second"]})

    def search(self, label=None):
        label = label or self.any_class()
        self.press_or_hit("/", "#find")
        self.type(label)
        self.pause(600)
        if self.random.random() < 0.5:
            self.hit("#match-0")
        else:
            self.enter()
        self.mean_label(label)

    def enter(self):
        """Now and then twice by mistake."""
        self.press("Enter")
        if self.random.random() < 0.3:
            self.pause(self.random.randint(40, 350))
            self.press("Enter")
            self.given["doubles"] += 1

    def add_class(self):
        self.search(self.random.choice(NEW_CLASSES))

    def type_word(self, word=None):
        """Without `/`, and meaning no label."""
        self.type(word or self.random.choice(WORDS))
        self.pause(1100)
        if self.page.is_visible("#picker"):
            self.press("Escape")

    def type_class(self):
        """Without `/`, and perhaps with one finger."""
        label = self.random.choice([name for name in sorted(self.keys) if name != "Cyan"])  # C goes through a class
        self.type(label.lower(), slowest=900)
        self.enter()
        self.mean_label(label)

    def skip(self):
        self.press_or_hit("s", "#skip")
        self.mean({place: None for place in self.screen.meant() if place in self.screen.open()})

    def accept(self):
        self.unzoom()
        if self.random.random() < 0.5:
            self.enter()
        else:
            self.hit("#accept")
        places = self.acceptable(self.screen.selected or self.screen.open())
        self.mean({place: self.screen.tiles[place]["guess"] for place in places}, goes_on=not self.screen.selected)

    def undo(self):
        if self.steps:
            self.press_or_hit(self.random.choice(["u", "Control+z"]), "#undo")
            is_zoomed = self.screen.is_zoomed
            self.labels, self.skipped, self.screen = self.steps.pop()
            self.screen.is_zoomed = is_zoomed
            self.forget_unused_classes()
            self.given["undos"] += 1

    # What befalls them

    def open_tab(self):
        self.page, self.mouse, self.steps = self.context.new_page(), None, []
        self.page.on("pageerror", lambda error: self.faults.append(error))
        self.page.goto(self.line.url)
        self.look()

    def reload(self):
        """In an outage, that leaves them with the browser's error page until it is over."""
        if not self.is_online:
            self.page.evaluate("location.reload()")
            self.page.wait_for_function("location.protocol === 'chrome-error:'")
            self.reconnect()
        self.page.goto(self.line.url)
        self.mouse = None
        self.look()

    def close_tab(self):
        self.page.close()
        self.reconnect()
        self.open_tab()

    def outage(self, state=None):
        self.line.state = state or self.random.choice([DOWN, DEAF])

    def kill_server(self):
        if not self.is_killed:
            self.line.kill_server()
            self.is_killed = True

    def reconnect(self):
        if self.is_killed:
            self.line.start_server()
        self.line.state, self.is_killed = UP, False

    def recover(self):
        self.reconnect()
        self.check_store()

    def overtaken(self):
        """Somebody else changes a label that they have just given, and then they undo it."""
        self.recover()
        self.unzoom()
        name, *_ = self.names(self.screen.meant())
        self.number_key("Red")
        self.check_store()
        latest = feedback.latest(labels.batches(self.workspace, self.name))
        [answer] = [
            {"hash": h, "label": "Blue", "batch": each.batch} for h, each in latest.items() if each.name == name
        ]
        httpx.post(f"{self.line.server.url}api/labels", json=[answer], trust_env=False, timeout=60).raise_for_status()
        self.undo()
        self.pause(1100)
        self.labels[name], self.steps = "Blue", []
        self.screen.answered.add(self.screen.cursor)
        expect(self.page.get_by_role("alert").filter(has_text="labelled elsewhere")).to_be_visible()
        expect(self.page.locator(f".tile:has(img[alt='{name}']) .label")).to_have_text("✓ Blue")
        if not self.screen.is_zoomed:
            self.hit("#notice .dismiss")
