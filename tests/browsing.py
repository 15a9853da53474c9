"""A real, headless Chromium."""

import os
import shutil
from contextlib import contextmanager

import pytest
from selenium import webdriver

QUIET = (
    *("--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-sync"),
    *("--disable-background-networking", "--disable-component-update", "--window-size=1300,900"),
    "--host-resolver-rules=MAP * ~NOTFOUND",
)


class Browser(webdriver.Chrome):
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
