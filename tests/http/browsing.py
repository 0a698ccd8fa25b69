"""Visits a server's pages in headless Chromium."""

import contextlib

from playwright.sync_api import expect

PHONE = {"width": 340, "height": 700}

expect.set_options(timeout=60_000)


@contextlib.contextmanager
def visiting(browser, server, path="", key=None, state="Ready", **options):
    """Fails if a script does, if the policy is broken, or if a request leaves the server."""
    faults, own = [], (server.url, f"blob:{server.url}")
    with browser.new_context(permissions=["clipboard-read", "clipboard-write"], **options) as tabs:
        tabs.set_default_timeout(60_000)
        page = tabs.new_page()
        page.on("pageerror", lambda error: faults.append(error))
        page.on("console", lambda line: "Failed to load" in line.text or faults.append(line.text))
        page.on("request", lambda r: r.url.startswith(own) or faults.append(r.url))
        page.goto(server.url + path)
        if key:
            unlock(page, key)
        expect(page.locator("#state")).to_have_text(state)
        yield page
    assert not faults, faults


def unlock(page, key):
    page.get_by_label("API key").fill(key)
    page.get_by_role("button", name="Unlock").click()


def is_as_wide_as_a_phone(page):
    return page.evaluate("document.documentElement.scrollWidth") == PHONE["width"]
