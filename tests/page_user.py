"""What a user does with the page, and what they then see."""

import itertools
import json
from urllib.parse import parse_qsl, urlsplit

from selenium.webdriver import ActionChains
from selenium.webdriver.common.by import By
from selenium.webdriver.support.wait import WebDriverWait


class PageUser:
    def __init__(self, driver):
        self.driver = driver
        self.errors = []
        self._visits = itertools.count()
        driver.script.add_javascript_error_handler(lambda error: self.errors.append(error.text))

    def visit(self, path, fragment=""):
        """The query differs each time, because a change of the fragment alone would not load the page again."""
        self.driver.get(f"{path.resolve().as_uri()}?{next(self._visits)}#{fragment}")

    def resize(self, width, height):
        size = {"width": width, "height": height}
        self.driver.browsing_context.set_viewport(context=self.driver.current_window_handle, viewport=size)
        self.wait_until(lambda: self.run("return innerWidth") == width)
        self.driver.execute_async_script("requestAnimationFrame(() => requestAnimationFrame(arguments[0]))")

    def wait_until(self, condition):
        WebDriverWait(self.driver, 20, poll_frequency=0.03).until(lambda _: condition())

    def run(self, script, *arguments):
        return self.driver.execute_script(script, *arguments)

    def all(self, selector):
        return self.driver.find_elements(By.CSS_SELECTOR, selector)

    def each(self, selector, expression):
        return self.run(f"return [...document.querySelectorAll(arguments[0])].map((e) => {expression})", selector)

    def texts(self, selector):
        return self.each(selector, "e.textContent")

    def find(self, selector, text=""):
        return self.all(selector)[[text in found for found in self.texts(selector)].index(True)]

    def item(self, title, part=""):
        return self.find(f"#stage [aria-label={json.dumps(title, ensure_ascii=False)}] {part}")

    def pointer(self):
        return ActionChains(self.driver, duration=0)

    def click(self, element):
        self.run("arguments[0].closest('#stage') || arguments[0].scrollIntoView({block: 'nearest'})", element)
        self.pointer().click(element).perform()

    def press(self, *keys):
        self.pointer().send_keys(*keys).perform()

    def results(self, text):
        """Each as its label and its note."""
        script = "const box = document.getElementById('search'); box.value = arguments[0]; box.blur(); box.focus();"
        self.run(script + "box.dispatchEvent(new Event('input'))", text)
        return [tuple(row) for row in self.each("#results [role=option]", "[...e.children].map((c) => c.textContent)")]

    def lit(self, kind="node"):
        return set(self.each(f"#stage .{kind}.lit", "e.ariaLabel"))

    def area(self, element):
        return self.run("return arguments[0].getBoundingClientRect().toJSON()", element)

    def is_within(self, element, selector):
        inner, outer = self.area(element), self.area(self.find(selector))
        starts, ends = ("left", "top"), ("right", "bottom")
        return all(inner[side] > outer[side] - 1 for side in starts) and all(inner[s] < outer[s] + 1 for s in ends)

    @property
    def crumbs(self):
        return self.texts("#crumbs button")

    @property
    def title(self):
        return self.texts("#details h2 > span")[0]

    @property
    def details(self):
        return dict(self.each("#details dt", "[e.textContent, e.nextElementSibling.textContent]"))

    @property
    def address(self):
        return dict(parse_qsl(urlsplit(self.run("return location.href")).fragment))

    @property
    def view(self):
        """Where the first box is on the screen, and how large."""
        area = self.area(self.find("#stage .node .shape"))
        return [area[side] for side in ("x", "y", "width")]

    @property
    def focus(self):
        return self.run("const e = document.activeElement; return e.id || e.dataset.path || e.tagName")
