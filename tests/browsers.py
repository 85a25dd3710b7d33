"""Starts the system's own Chromium or Firefox, with no traffic in the background."""

import os
import shutil

from selenium import webdriver

# For each, the names that the browser may have, and its driver's. Naming the driver keeps Selenium from fetching one.
_PROGRAMS = {
    "chromium": (("chromium", "chromium-browser", "google-chrome"), "chromedriver"),
    "firefox": (("firefox-esr", "firefox"), "geckodriver"),
}
_CHROMIUM_FLAGS = [
    "--headless",
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--host-resolver-rules=MAP * ~NOTFOUND",
]
# geckodriver itself turns off updates and safe browsing.
_FIREFOX_PREFERENCES = {
    "datareporting.healthreport.uploadEnabled": False,
    "datareporting.policy.dataSubmissionEnabled": False,
    "toolkit.telemetry.enabled": False,
    "network.dns.disabled": True,
    "network.trr.mode": 5,
    "network.captive-portal-service.enabled": False,
    "network.connectivity-service.enabled": False,
    "dom.push.connection.enabled": False,
    "browser.region.network.url": "",
    "browser.topsites.contile.enabled": False,
    "extensions.systemAddon.update.enabled": False,
    "services.settings.server": "data:,#remote-settings-dummy/v1",
}


class NotInstalledError(Exception):
    pass


def launch(name):
    browsers, driver = _PROGRAMS[name]
    browser_path, driver_path = next(filter(None, map(shutil.which, browsers)), None), shutil.which(driver)
    if not (browser_path and driver_path):
        raise NotInstalledError(f"{browsers[0]} and {driver} must both be on PATH.")
    os.environ.update(SE_OFFLINE="true", SE_AVOID_STATS="true")  # should Selenium Manager run after all
    options = webdriver.ChromeOptions() if name == "chromium" else webdriver.FirefoxOptions()
    options.binary_location = browser_path
    options.enable_bidi = True  # for the page's errors, and the exact size of the viewport
    return _chromium(options, driver_path) if name == "chromium" else _firefox(options, driver_path)


def _chromium(options, driver_path):
    for flag in _CHROMIUM_FLAGS:
        options.add_argument(flag)
    if hasattr(os, "geteuid") and os.geteuid() == 0:
        options.add_argument("--no-sandbox")  # it refuses to start as root otherwise
    return webdriver.Chrome(options, webdriver.ChromeService(driver_path))


def _firefox(options, driver_path):
    options.add_argument("--headless")
    for preference, value in _FIREFOX_PREFERENCES.items():
        options.set_preference(preference, value)
    environment = {**os.environ, "MOZ_REMOTE_SETTINGS_DEVTOOLS": "1"}  # or a release ignores services.settings.server
    return webdriver.Firefox(options, webdriver.FirefoxService(driver_path, env=environment))
