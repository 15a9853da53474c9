"""A real, headless Chromium."""

import os
import shutil
import time
from contextlib import contextmanager

import pytest
from selenium import webdriver

QUIET = (
    *("--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-sync"),
    *("--disable-background-networking", "--disable-component-update", "--window-size=1300,900"),
    "--host-resolver-rules=MAP * ~NOTFOUND",
)
DESKTOP, PHONE = (1300, 900), (390, 664)


class Browser(webdriver.Chrome):
    def visit(self, file, size=DESKTOP):
        self.resize(size)
        self.get(file.as_uri())

    def resize(self, size):
        """A small window is a phone's, on which `click` is a finger's tap."""
        self.is_phone = min(size) < 600
        screen = {"width": size[0], "height": size[1], "deviceScaleFactor": 1}
        self.execute_cdp_cmd(
            "Emulation.setDeviceMetricsOverride", screen | {"mobile": self.is_phone}
        )
        self.execute_cdp_cmd("Emulation.setTouchEmulationEnabled", {"enabled": self.is_phone})

    def box(self, selector):
        """Where it lies in the window, once it has been scrolled to."""
        script = """const found = document.querySelector(arguments[0]);
            found.scrollIntoView({block: "nearest"});
            return found.getBoundingClientRect().toJSON()"""
        return self.execute_script(script, selector)

    def middle(self, selector):
        box = self.box(selector)
        return {"x": box["x"] + box["width"] / 2, "y": box["y"] + box["height"] / 2}

    def mouse(self, kind, spot, **details):
        self.execute_cdp_cmd("Input.dispatchMouseEvent", {"type": kind, **spot, **details})

    def finger(self, kind, *spots, **details):
        touch = {"type": kind, "touchPoints": spots, **details}
        self.execute_cdp_cmd("Input.dispatchTouchEvent", touch)

    def click(self, selector, again_after=None):
        """A second click carries its own time, which a busy machine cannot stretch."""
        spot, started = self.middle(selector), time.time()
        for delay in filter(lambda delay: delay is not None, (0, again_after)):
            time.sleep(delay)
            when = {"timestamp": started + delay}
            if self.is_phone:
                self.finger("touchStart", spot, **when)
                self.finger("touchEnd", **when)
            else:
                for kind in ("mousePressed", "mouseReleased"):
                    self.mouse(kind, spot, button="left", clickCount=1, **when)

    def one(self, selector):
        return self.find_element("css selector", selector)

    def texts(self, selector):
        script = "return [...document.querySelectorAll(arguments[0])].map((e) => e.textContent)"
        return self.execute_script(script, selector)

    def assert_quiet(self):
        """The page raised no error, and asked for no other file."""
        assert [line for line in self.get_log("browser") if line["level"] == "SEVERE"] == []
        assert self.execute_script("return performance.getEntriesByType('resource').length") == 0


@contextmanager
def chromium(downloads):
    program = shutil.which("chromium") or shutil.which("chromium-browser")
    driver = shutil.which("chromedriver")
    if not (program and driver):
        assert not os.environ.get("CI"), "CI must test in a real Chromium"
        pytest.skip("needs Chromium: apt-get install chromium chromium-driver")
    options = webdriver.ChromeOptions()
    options.binary_location = program
    for flag in (*QUIET, *(["--no-sandbox"] if os.geteuid() == 0 else [])):
        options.add_argument(flag)
    options.add_experimental_option("prefs", {"download.default_directory": str(downloads)})
    options.set_capability("goog:loggingPrefs", {"browser": "ALL"})
    with Browser(options, webdriver.ChromeService(driver)) as browser:
        yield browser
