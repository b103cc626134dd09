"""Drives the machine's own Chromium through Playwright.

Playwright holds the thread's event loop while it is open, so use it only in modules that have no async tests.
"""

import contextlib
import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

from kit.processes import PATIENCE_S

_KEEP_TO_ITSELF = [
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--no-proxy-server",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]

expect.set_options(timeout=PATIENCE_S * 1000)


@contextlib.contextmanager
def chromium():
    """It takes a second to start, so share it by a module's fixture."""
    program = next(filter(None, map(shutil.which, ["chromium", "chromium-browser", "google-chrome"])), None)
    if program is None:
        pytest.skip("there is no Chromium; run scripts/install-servers")
    with (
        sync_playwright() as playwright,
        playwright.chromium.launch(executable_path=program, args=_KEEP_TO_ITSELF) as it,
    ):
        yield it


@contextlib.contextmanager
def visit(browser, url, **options):
    """Give a Playwright page that shows `url`, a file or a server on 127.0.0.1. `options` are those of `new_context`.

    The test fails if a script throws, or the page breaks its content security policy or asks for anything elsewhere.
    """
    home = url if url.startswith("file:") else "/".join(url.split("/")[:3]) + "/"
    faults = []

    def refuse(route):
        faults.append(f"it asked for {route.request.url}")
        route.abort()

    with browser.new_context(**{"viewport": {"width": 1280, "height": 800}} | options) as context:
        context.set_default_timeout(PATIENCE_S * 1000)
        context.route(lambda address: not address.startswith(home), refuse)
        page = context.new_page()
        page.on("pageerror", lambda error: faults.append(error.stack or error.message))
        page.on("console", lambda line: "Content Security Policy" in line.text and faults.append(line.text))
        page.goto(url)
        try:
            yield page
        finally:
            assert not faults, faults
