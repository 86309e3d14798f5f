"""A report in headless Chromium, opened from its file."""

import shutil

from selenium import webdriver
from selenium.webdriver.common.by import By
from selenium.webdriver.support.wait import WebDriverWait

# The last one leaves the browser no host to reach.
_FLAGS = ("--headless=new", "--no-sandbox", "--disable-dev-shm-usage", "--host-resolver-rules=MAP * ~NOTFOUND")


def find_programs():
    return shutil.which("chromium") or shutil.which("google-chrome"), shutil.which("chromedriver")


class Browser:
    def __init__(self):
        options = webdriver.ChromeOptions()
        options.binary_location, driver = find_programs()  # with both named, Selenium downloads nothing
        for flag in _FLAGS:
            options.add_argument(flag)
        options.set_capability("goog:loggingPrefs", {"browser": "ALL"})
        self.driver = webdriver.Chrome(options, webdriver.ChromeService(driver))

    def open(self, path, width=1280, scheme="light", scripts=True, pixel_ratio=1, height=1000):
        emulate = self.driver.execute_cdp_cmd
        size = {"width": width, "height": height, "deviceScaleFactor": pixel_ratio, "mobile": False}
        emulate("Emulation.setDeviceMetricsOverride", size)
        emulate("Emulation.setEmulatedMedia", {"features": [{"name": "prefers-color-scheme", "value": scheme}]})
        emulate("Emulation.setScriptExecutionDisabled", {"value": not scripts})
        self.driver.get(path.as_uri())
        return self.settled() if scripts else self

    def settled(self):
        """Waits until the rows are unpacked, and the canvases painted."""
        wait = WebDriverWait(self.driver, 60, poll_frequency=0.02)
        wait.until(lambda _: self.assert_no_complaints() or self.all("#explorer[aria-busy=false]"))
        self.driver.execute_async_script("requestAnimationFrame(() => requestAnimationFrame(arguments[0]))")
        self.assert_no_complaints()
        return self

    def assert_no_complaints(self):
        """An exception in a script is one, and so is a request that the page's policy blocked."""
        complaints = self.driver.get_log("browser")
        assert not complaints, complaints

    def all(self, selector):
        return self.driver.find_elements(By.CSS_SELECTOR, selector)

    def one(self, selector):
        (found,) = self.all(selector)
        return found

    def texts(self, selector):
        return self.evaluate("[...document.querySelectorAll(arguments[0])].map((node) => node.textContent)", selector)

    def evaluate(self, expression, *arguments):
        return self.driver.execute_script(f"return {expression}", *arguments)

    def click(self, selector, text=""):
        self.all(selector)[[text in found for found in self.texts(selector)].index(True)].click()
        self.settled()

    def is_in_view(self, selector):
        box = self.evaluate("arguments[0].getBoundingClientRect()", self.one(selector))
        return box["top"] > -1 and box["bottom"] < self.evaluate("innerHeight") + 1

    def point_at(self, selector, across, down):
        """Actions that begin at these fractions of an element's width and height."""
        node = self.one(selector)
        self.evaluate("arguments[0].scrollIntoView({block: 'center'})", node)
        x, y = round((across - 0.5) * node.size["width"]), round((down - 0.5) * node.size["height"])
        return webdriver.ActionChains(self.driver, duration=0).move_to_element_with_offset(node, x, y)

    def painted(self, selector, colour):
        """Where a canvas has one of the style sheet's colours: fractions of its size as left, top, right, bottom."""
        return self.driver.execute_script(_PAINTED, self.one(selector), colour)


_PAINTED = """
const [canvas, name] = arguments, {width, height} = canvas;
const wanted = getComputedStyle(canvas).getPropertyValue(`--${name}`).match(/\\w\\w/g).map((hex) => parseInt(hex, 16));
const copy = new OffscreenCanvas(width, height).getContext("2d");  // reading the page's own twice logs a warning
copy.drawImage(canvas, 0, 0);
const {data} = copy.getImageData(0, 0, width, height);
let box = null;
for (let at = 0; at < width * height; at++) {
  if (data[4 * at + 3] < 128 || wanted.some((level, i) => Math.abs(level - data[4 * at + i]) > 3)) continue;
  const x = (at % width) / width, y = Math.floor(at / width) / height;
  box = box ? [Math.min(box[0], x), box[1], Math.max(box[2], x), y] : [x, y, x, y];
}
return box;
"""
