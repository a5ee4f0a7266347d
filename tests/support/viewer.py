"""A viewer under a person's hands: real keys, and a pointer that travels, presses and pauses."""

import re

from playwright.sync_api import expect

PHONE = {"viewport": {"width": 390, "height": 800}, "has_touch": True, "is_mobile": True}

_KEY, _PRESS, _BETWEEN_CLICKS = 15, 70, 150  # milliseconds


def middle(locator):
    area = locator.bounding_box()
    return area["x"] + area["width"] / 2, area["y"] + area["height"] / 2


class Viewer:
    """The parts of one viewer on a page."""

    def __init__(self, page, root=None):
        self.page, self.root = page, root or page.locator(".nk-viewer:not(.nk-inset)").first
        self.canvas, self.details = self.root.locator(".nk-canvas"), self.root.locator(".nk-details")
        self.picture, self.selected = self.canvas.locator("> *"), self.canvas.locator(".nk-selected")
        self.search, self.hits = self.root.get_by_label("Find a node"), self.root.locator(".nk-hits > div")
        self.where, self.legend = self.root.locator(".nk-where"), self.root.locator(".nk-legend")
        expect(self.picture).to_be_visible()

    def box(self, text):
        return self.canvas.locator(".nk-box", has_text=text).first

    def click(self, target, times=1):
        """The pointer stays where it first came down, whatever moves under it."""
        if not isinstance(target, tuple):
            target.hover()
            target = middle(target)
        self.page.mouse.move(*target)
        for count in range(1, times + 1):
            self.page.mouse.down(click_count=count)
            self.page.wait_for_timeout(_PRESS)
            self.page.mouse.up(click_count=count)
            self.page.wait_for_timeout(_BETWEEN_CLICKS * (count < times))

    def push(self, name):
        self.click(self.root.get_by_role("button", name=name, exact=True))

    def choose(self, name):
        self.click(self.root.get_by_title("More"))
        self.push(name)

    def drag(self, across, down):
        x, y = middle(self.canvas)
        self.page.mouse.move(x, y)
        self.page.mouse.down()
        self.page.mouse.move(x + across, y + down, steps=5)
        self.page.mouse.up()

    def pinch(self, factor):
        x, y = middle(self.canvas)
        fingers = self.page.context.new_cdp_session(self.page)

        def touch(kind, *offsets):
            points = [{"x": x + offset, "y": y, "id": finger} for finger, offset in enumerate(offsets)]
            fingers.send("Input.dispatchTouchEvent", {"type": kind, "touchPoints": points})

        touch("touchStart", -40, 40)
        for step in range(1, 6):
            reach = 40 * (1 + (factor - 1) * step / 5)
            touch("touchMove", -reach, reach)
        touch("touchEnd")

    def press(self, *keys):
        for key in keys:
            self.page.keyboard.press(key, delay=_KEY)

    def type(self, text):
        self.page.keyboard.type(text, delay=_KEY)

    def find(self, text):
        self.click(self.search)
        self.press("Control+a")
        self.type(text)
        self.press("Enter")

    @property
    def scale(self):
        return float(re.search(r"scale\(([\d.]+)", self.picture.get_attribute("style"))[1])

    def expect_selected(self, name):
        expect(self.details.locator("h4 + div")).to_have_text(name)
        expect(self.selected).to_be_in_viewport(ratio=0.95)
