"""The page, in real Chromium."""

import json
import subprocess
import sys
import threading

import providers
import pytest
from support import environment

import shepherd as sp
from shepherd.testing import call

pytestmark = pytest.mark.slow


@sp.task
def job(repo: sp.GitRepo) -> str:
    """Write the answer."""


def test_follow_a_live_run_fork_a_step_and_apply(ws, root, page, expect, monkeypatch):
    seen = threading.Event()

    def model(request):
        last = request.messages[-1]
        if len(request.messages) == 1:
            return call("bash", command="echo draft >answer")
        if last.role == "user":
            return call("write", path="answer", content=last.text)
        if len(request.messages) == 3:
            seen.wait(90)
            return call("bash", command="echo wrong >answer")
        return sp.Reply("Done.", usage=sp.Usage(100_000, 100_000, 5))

    with providers.serve(model, monkeypatch):
        command = [sys.executable, "-m", "shepherd", "ui", "--json", "--backend", ws.backend]
        with subprocess.Popen(command, cwd=root, env=environment(), stdout=subprocess.PIPE) as ui:
            try:
                page.goto(json.loads(ui.stdout.readline())["url"])
                expect(page.get_by_text("There are no runs here yet")).to_be_visible()
                ws.start(job.options(model="openai-chat:scripted"), ws.repo())
                expect(page.locator("#doing")).to_contain_text("model openai-chat:scripted")
                expect(page.locator("#rows .row")).to_have_count(3)
                seen.set()
                expect(page.locator("#status")).to_have_text("finished")
                expect(page.locator("#panel")).to_contain_text("Done.")
                expect(page.locator("#usage")).to_contain_text("from the cache99%")

                page.get_by_role("option").filter(has_text="echo draft").click()
                expect(page.locator("td.code.plus")).to_have_text("draft")
                page.get_by_role("button", name="Fork from here").click()
                page.get_by_label("A note for the agent").fill("right")
                page.get_by_label("Name").fill("retry")
                page.get_by_role("button", name="Fork", exact=True).click()
                expect(page.locator("#name")).to_have_text("retry")
                expect(page.locator("#status")).to_have_text("finished")

                page.get_by_role("tab", name="Compare").click()
                expect(page.locator("#panel h2")).to_have_text("They part after step 2")
                expect(page.locator("td.code.minus, td.code.plus")).to_have_text(["wrong", "right"])
                assert not (root / "answer").exists()
                page.get_by_role("button", name="Apply").click()
                page.get_by_role("dialog").get_by_role("button", name="Apply").click()
                expect(page.get_by_role("status")).to_contain_text("Applied")
                assert (root / "answer").read_text() == "right"
            finally:
                seen.set()
                ui.terminate()
        assert ui.returncode == 0


def test_markup_in_output_and_names_stays_text(ws, server, page, expect):
    script, image = "<script>alert(1)</script>", "<img src=x onerror=alert(2)>"
    run = ws.open()
    run.fork(name="other")
    run.sh(f"echo '{script}' | tee '{image}'; printf '\\033[2J'")
    page.goto(f"{server.url}#{run.id}")
    expect(page.locator("#panel pre").nth(1)).to_have_text(f"{script}\n\\x1b[2J")
    for tab in ("Step", "Changes", "Compare", "Prompts", "Files"):
        page.get_by_role("tab", name=tab).click()
        expect(page.locator(f"#panel[data-tab={tab}]")).to_contain_text(image)
        assert page.locator("main :is(script, img)").count() == 0
    page.get_by_role("button", name=image, exact=True).click()
    expect(page.locator("td.code")).to_have_text(script)
    page.get_by_role("button", name="Blame").click()
    expect(page.locator("td.author")).to_contain_text(script)
    page.keyboard.press("/")
    page.keyboard.type("alert(1)")
    expect(page.locator(".snippet")).to_contain_text(script)
    page.get_by_role("button", name="Apply").click()
    expect(page.get_by_role("dialog")).to_contain_text(image)
    assert page.locator("body :is(script, img[onerror])").count() == 0


def test_the_keyboard_alone_in_a_long_run(ws, root, server, page, expect):
    run = ws.open(name="long")
    for number in range(1, 251):
        run.write("README", str(number))
    page.emulate_media(color_scheme="dark")
    page.goto(server.url)
    heading = page.locator("#panel h2")
    expect(heading).to_contain_text("Step 250")
    assert page.locator("#rows .row").count() < 200
    for key, step in (("Home", 0), ("PageDown", 20), ("j", 21), ("ArrowUp", 20)):
        page.keyboard.press(key)
        expect(heading).to_have_text(f"Step {step}{run.trace[step].id[:8]}")
        expect(page.get_by_role("option", selected=True)).to_be_in_viewport()
    page.keyboard.press("r")
    expect(page.get_by_role("dialog")).to_be_visible()
    page.keyboard.press("Enter")
    expect(page.locator("#runs")).to_contain_text("step 20")
    expect(page.get_by_role("dialog")).to_be_hidden()
    page.keyboard.press("s")
    page.keyboard.type("far enough\n")
    expect(page.locator("#panel pre")).to_have_text("far enough")
    assert run.head.effect == sp.Say("far enough") and run.read("README") == b"20"

    (root / "README").write_text("mine")
    page.keyboard.press("a")
    expect(page.get_by_role("alert")).to_contain_text("conflicts with 1 file of yours")
    page.keyboard.press("Escape")
    expect(page.locator("body")).to_have_css("background-color", "rgb(20, 23, 28)")
    page.keyboard.press("t")
    expect(page.locator("body")).to_have_css("background-color", "rgb(255, 255, 255)")
    page.locator("#graph").evaluate("graph => graph.scrollTop = graph.scrollHeight")
    expect(page.locator(".head.shelved")).to_be_in_viewport()


def test_the_page_needs_its_token(server, page):
    assert page.goto(server.url.replace(server.token + "/", "")).status == 403
