"""Debian's headless Chromium, able to reach only the loopback address."""

import shutil

from harness import wait_until
from selenium import webdriver
from selenium.webdriver.common.by import By

DESKTOP_SIZE = (1280, 800)
PHONE_SIZE = (375, 720)
CHROMIUM_FLAGS = [
    "--headless",
    "--no-sandbox",  # Chromium does not start as root with it
    "--disable-gpu",
    "--disable-dev-shm-usage",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--no-first-run",
    "--no-proxy-server",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]


def is_chromium_installed():
    return bool(shutil.which("chromium") and shutil.which("chromedriver"))


class Browser(webdriver.Chrome):
    def __init__(self):
        options = webdriver.ChromeOptions()
        options.binary_location = shutil.which("chromium")
        options.set_capability("goog:loggingPrefs", {"browser": "ALL", "performance": "ALL"})
        for flag in CHROMIUM_FLAGS:
            options.add_argument(flag)
        # With an explicit path, Selenium does not try to download a driver.
        super().__init__(options, webdriver.ChromeService(shutil.which("chromedriver")))

    def emulate_screen(self, size=DESKTOP_SIZE, color_scheme="light", scale=1):
        metrics = {
            "width": size[0],
            "height": size[1],
            "deviceScaleFactor": scale,
            "mobile": size == PHONE_SIZE,
        }
        self.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", metrics)
        features = [{"name": "prefers-color-scheme", "value": color_scheme}]
        self.execute_cdp_cmd("Emulation.setEmulatedMedia", {"features": features})

    def query_selector(self, selector):
        return self.find_element(By.CSS_SELECTOR, selector)

    def get_texts(self, selector):
        script = "return [...document.querySelectorAll(arguments[0])].map((element) => element.textContent)"
        return self.execute_script(script, selector)

    def wait_for_text(self, selector, text):
        wait_until(
            lambda: any(text in found for found in self.get_texts(selector)), f"{selector} has {text!r}"
        )

    def press_keys(self, *keys):
        self.switch_to.active_element.send_keys(*keys)

    def wait_for_turns(self, count):
        wait_until(
            lambda: len(self.get_texts(".assistant[aria-busy=false]")) == count, f"{count} turns have ended"
        )
