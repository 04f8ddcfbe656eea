import re
import shutil
import threading
from importlib.util import find_spec

import pytest
from support import need

from shepherd.ui.api import Api
from shepherd.ui.server import Server

PATIENCE = 40_000


@pytest.fixture
def server(ws):
    with Server(Api(ws)) as made:
        threading.Thread(target=made.serve_forever, args=(0.01,), daemon=True).start()
        yield made
        made.shutdown()


@pytest.fixture(scope="module")
def browser():
    """One for a whole module. It cannot last longer, as Playwright keeps an event loop running in the thread."""
    need(find_spec("playwright"), "playwright")
    from playwright.sync_api import expect, sync_playwright

    expect.set_options(timeout=PATIENCE)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=need(shutil.which("chromium"), "chromium"))


@pytest.fixture
def page(browser):
    made, trouble = browser.new_page(viewport={"width": 1300, "height": 700}), []
    made.set_default_timeout(PATIENCE)
    made.on("pageerror", lambda error: trouble.append(error))
    made.on("console", lambda said: trouble.append(said.text) if re.search("Security Policy|Trusted", said.text) else None)
    made.on("dialog", lambda dialog: trouble.append(dialog.message))
    yield made
    made.close()
    assert not trouble


@pytest.fixture
def expect(browser):
    from playwright.sync_api import expect

    return expect


@pytest.fixture
def press(page):
    """Click buttons by their names, in the dialog if one is open."""

    def click(*names):
        for name in names:
            within = page.locator("dialog[open], body:not(:has(dialog[open]))")
            within.get_by_role("button", name=name, exact=True).click()

    return click
