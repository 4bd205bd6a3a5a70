"""The system's Chromium, driven by Playwright. It can resolve no name but localhost."""

import os
import shutil
from contextlib import contextmanager
from pathlib import Path
from urllib.parse import urlsplit

import pytest

_FLAGS = [
    *("--disable-gpu", "--disable-quic", "--disable-background-networking"),
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE localhost, EXCLUDE 127.0.0.1",
]


@contextmanager
def open_browser():
    if not (chromium := shutil.which("chromium")):
        pytest.skip("Chromium is not installed")
    from playwright.sync_api import expect, sync_playwright

    expect.set_options(timeout=30_000)
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium, args=_FLAGS)
        yield browser
        browser.close()


@contextmanager
def open_tab(browser, **options):
    faults = []

    def on_console(message):
        if message.type == "error" and "Failed to load resource" not in message.text:
            faults.append(message.text)

    def on_request(request):
        if urlsplit(request.url).hostname not in ("127.0.0.1", "localhost"):
            faults.append(request.url)

    with browser.new_context(viewport={"width": 1360, "height": 860}, **options) as context:
        page = context.new_page()
        page.on("pageerror", faults.append)
        page.on("console", on_console)
        page.on("request", on_request)
        yield page
    assert faults == []


@contextmanager
def open_page():
    with open_browser() as browser, open_tab(browser) as page:
        yield page


def photograph(page, name):
    """With SCREENSHOTS set to a folder, save the page in light and in dark, to be looked at."""
    if folder := os.environ.get("SCREENSHOTS"):
        for scheme in ("dark", "light"):
            page.emulate_media(color_scheme=scheme)
            page.screenshot(path=Path(folder, f"{name}-{scheme}.png"), full_page=True)


def check_on_a_phone(page, name):
    """Photograph the page at 390 px, and check that neither it nor a table scrolls sideways.

    A record's table is the user's own data, and may scroll inside its box.
    """
    size = page.viewport_size
    page.set_viewport_size({"width": 390, "height": 800})
    photograph(page, f"{name}-phone")
    too_wide = page.locator("html, .scroll:not(.record *)").evaluate_all(
        "all => all.filter(e => e.scrollWidth > e.clientWidth).map(e => e.innerText)"
    )
    page.set_viewport_size(size)
    assert too_wide == []


def click_twice(button):
    """Click twice before any request is answered, and wait until the page has both answers."""
    button.evaluate(
        """async (button) => {
            const [real, bodies] = [fetch, []];
            window.fetch = (...request) => {
                const answer = real(...request);
                bodies.push(answer.then((response) => response.clone().text()));
                return answer;
            };
            button.click();
            button.click();
            window.fetch = real;
            await Promise.all(bodies);
            await new Promise((drawn) => requestAnimationFrame(() => setTimeout(drawn)));
        }"""
    )
