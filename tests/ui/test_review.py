"""In Chromium: reading an agent's work as one reads a pull request."""

import base64
import shutil
import socket
import subprocess
import sys
from pathlib import Path
from urllib.parse import urlsplit

import llama
import providers
import pytest
from pictures import picture
from support import need, until
from wrapping import Shepherd

import shepherd as sp
from shepherd.testing import Scripted, call

pytestmark = pytest.mark.slow
AXE = "axe-core@4.14.1"
VIEWS = ("Step", "Files", "Changes", "Compare", "Prompts", "Search")
CODE = '# Prices\ndef total(items):\n    """The sum."""\n    return sum(items) + 1\n'


@sp.task
def job(repo: sp.GitRepo, request: str) -> str:
    """Do what is requested."""


@pytest.fixture
def run(ws):
    """Two prompts of a scripted agent."""
    script = [call("write", path="src/shop.py", content=CODE), call("bash", command="echo Checked$((6*7))"), "Added."]
    script += [call("bash", command="sed -i 's/+ 1/+ fee/' src/sh*.py; echo 5 >fee"), "Changed."]
    made = ws.run(job.options(model=Scripted(script)), ws.repo(), "Add a total")
    return made.say("Charge a fee").resume().wait()


def test_steps_stand_under_their_prompts_and_runs_can_be_filtered(ws, run, server, page, expect):
    ws.run(job.options(name="unrelated", tags={"seed": 7}, model=Scripted(["No."])), ws.repo(), "Other")
    page.goto(f"{server.url}#{run.id}?view=Prompts")
    expect(page.locator("#prompt")).to_have_text("Prompt 2 of 2Charge a fee")
    later, earlier = page.locator(".prompt").nth(0), page.locator(".prompt").nth(1)
    expect(later.locator(".path")).to_have_text(["fee", "src/shop.py"])
    earlier.get_by_text("Add a total").click()
    expect(earlier.locator(".path")).to_have_text(["src/shop.py"])
    earlier.get_by_role("button").filter(has_text="echo Checked").click()
    expect(page.locator("#panel")).to_contain_text("Checked42")
    expect(page.locator("#prompt")).to_contain_text("Prompt 1 of 2")

    expect(page.locator("#runs button")).to_have_count(2)
    page.get_by_label("Filter runs").press_sequentially("a total finished")
    expect(page.locator("#runs button")).to_have_count(1)
    expect(page.locator("#runs button")).to_contain_text("Add a total")
    expect(page.locator("#runs time")).to_have_text(["just now"])
    page.get_by_label("Filter runs").fill("seed=7")
    expect(page.locator("#runs button b")).to_have_text(["unrelated"])


def test_search_and_going_to_a_step(run, server, page, expect):
    page.goto(server.url)
    expect(page.locator("#panel")).to_contain_text("Changed.")
    page.keyboard.press("/")
    box = page.get_by_label("Search the steps")
    expect(box).to_be_focused()
    for text, where in (("checked42", ["stdout"]), ("SHOP.py", ["path", "write", "calls write"]), ("no (such", [])):
        box.fill(text)
        expect(page.locator(".snippet i")).to_have_text(where)
    expect(page.locator("#found")).to_have_text("0 steps found")
    box.fill("99")
    box.press("Enter")
    expect(page.get_by_role("status")).to_contain_text("There is no step 99")
    box.fill("4")
    box.press("Enter")
    expect(page.locator("#panel h2")).to_contain_text("Step 4")


def test_a_diff_leads_to_blame_and_history(run, server, page, expect, press):
    page.goto(f"{server.url}#{run.id}/{run.trace[8].id}")
    shop = page.locator("details").filter(has_text="src/shop.py")
    expect(shop.locator("mark")).to_have_text(["1", "fee"])
    expect(shop.locator(".t-keyword")).to_have_text(["def", "return", "return"])
    expect(shop.locator("tr:has(.minus):has(.plus)")).to_have_count(0)
    press("Side by side")
    expect(shop.locator("tr:has(.minus):has(.plus)")).to_have_count(1)
    shop.get_by_role("button", name="Blame").click()
    expect(page.locator("td.author button")).to_contain_text(["Add a total", "8 Charge a fee"])
    press("History")
    expect(page.locator(".hits .number")).to_have_text(["8", "2"])
    page.locator(f"#step-{run.trace[4].id}").click()
    expect(page.locator(".hits .number")).to_have_text(["2"])
    press("Blame")
    page.locator("td.author button").click()
    expect(page.locator("#panel h2")).to_contain_text("Step 2")


def test_a_long_file_is_drawn_as_it_is_scrolled_to_and_a_picture_shows(ws, server, page, expect):
    run = ws.open()
    run.write("long.py", "".join(f"value_{number} = compute({number}, 'text')\n" for number in range(18_000)))
    run.write("shot.png", picture(size=(3, 1)))
    page.goto(server.url)
    expect(page.get_by_alt_text("shot.png, after")).to_have_js_property("naturalWidth", 3)
    page.goto(f"{server.url}#{run.id}?view=Files&path=long.py")
    expect(page.locator("td.code").first).to_contain_text("value_0 ")
    page.locator("#panel").evaluate("panel => panel.scrollTop = panel.scrollHeight")
    expect(page.locator("td.code").last).to_contain_text("value_17999 ")
    assert page.locator("td.code").count() < 1000


@sp.effect
def screenshot() -> list[sp.Image]:
    """Take two."""
    return [sp.Image(picture("WEBP", (7, 2))), sp.Image(picture("GIF", (6, 2)))]


@sp.task(tools=[screenshot])
def look(repo: sp.GitRepo, shot: sp.Image) -> str:
    """Compare."""


def test_the_images_of_a_conversation_show_at_their_steps(ws, root, server, page, expect):
    (root / "a.jpg").write_bytes(picture("JPEG", (5, 2)))
    model = Scripted([call("read", path="a.jpg"), call("screenshot"), "Alike."])
    run = ws.run(look.options(model=model), ws.repo(), sp.Image(picture(size=(4, 2))))
    for step, widths in ((0, [4]), (2, [5]), (4, [7, 6]), (5, [])):
        page.goto(f"{server.url}#{run.id}/{run.trace[step].id}")
        expect(page.locator("#panel h2")).to_contain_text(f"Step {step}")
        expect(page.locator("#panel img")).to_have_count(len(widths))
        for at, width in enumerate(widths):
            expect(page.locator("#panel img").nth(at)).to_have_js_property("naturalWidth", width)


def test_the_images_and_tool_results_of_a_loop_on_an_sdk_show(ws, server, page, expect):
    @sp.task
    def own(shot: sp.Image) -> str:
        import openai

        url = "data:image/png;base64," + base64.b64encode(shot.data).decode()
        messages = [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": url}}]}]
        for _ in range(2):
            said = openai.OpenAI().chat.completions.create(model="scripted", messages=messages).choices[0].message
            messages += [
                said,
                *({"role": "tool", "tool_call_id": one.id, "content": "Zoomed"} for one in said.tool_calls or ()),
            ]
        return said.content

    run = ws.run(own.options(model=Scripted([call("zoom"), "Seen."])), sp.Image(picture(size=(9, 2))))
    assert run.result == "Seen.", run.error
    page.goto(f"{server.url}#{run.id}/{run.trace[1].id}")
    expect(page.get_by_alt_text("prompt: image")).to_have_js_property("naturalWidth", 9)
    page.goto(f"{server.url}#{run.id}?view=Search&query=zoomed")
    expect(page.locator(".snippet")).to_have_text(["tool resultZoomed"])


def test_chosen_files_are_applied_and_a_conflict_shows_both_versions(ws, root, server, page, expect, press):
    ws.open().sh("echo 1 >a; echo 2 >'b*'; echo 3 >bb; echo theirs >README")
    (root / "README").write_text("mine\n")
    page.goto(server.url)
    press("Apply")
    expect(page.locator("dialog td.code")).to_have_text(["mine", "theirs"])
    page.get_by_role("checkbox", name="bb", exact=True).uncheck()
    press("Apply 2 files")
    expect(page.locator("#applied")).to_have_text("partly applied")
    assert [(root / name).exists() for name in ("a", "b*", "bb")] == [True, True, False]
    assert (root / "README").read_text() == "mine\n"
    press("Apply")
    page.get_by_label("between conflict markers").check()
    press("Apply")
    expect(page.get_by_role("status")).to_contain_text("README")
    assert (root / "bb").exists() and all(word in (root / "README").read_text() for word in ("<<<<<<<", "mine", "theirs"))


def test_output_has_its_colours_and_git_s_own_files_are_only_counted(ws, server, page, expect):
    ws.open().sh(r"git init -q; touch new; printf '\033[1;31mFAILED\033[0m \033[8;38;5;0mhidden\033[m\033[2J\r\n'")
    page.goto(server.url)
    expect(page.locator("#panel pre").nth(1)).to_have_text(r"FAILED hidden\x1b[2J")
    expect(page.locator("#panel pre span")).to_have_text(["FAILED"])
    expect(page.locator("#panel pre span")).to_have_css("color", "rgb(174, 36, 40)")
    expect(page.locator("#panel .path")).to_have_text(["new"])
    expect(page.locator("#panel")).to_contain_text("files in .git")


def test_a_revert_says_what_it_undid_outside_and_a_failed_run_what_to_do(ws, server, page, expect, press):
    @sp.effect(undo=lambda result: None)
    def announce() -> None:
        """Tell everyone."""

    @sp.effect
    def mail() -> None:
        """Write to someone."""

    def fail(request):
        raise sp.ShepherdError("No credit.", "Pay, and resume.")

    run = ws.run(
        job.options(model=Scripted([[call("announce"), call("mail")], fail]), tools=[announce, mail]), ws.repo(), "Go"
    )
    page.goto(f"{server.url}#{run.id}/{run.trace[0].id}")
    expect(page.locator("#doing")).to_have_text("At step 3. Pay, and resume.")
    press("Revert job to here")
    expect(page.locator("dialog")).to_contain_text("calls the undo")
    press("Revert")
    expect(page.get_by_role("status")).to_contain_text("there is no undo: mail at step 3")
    expect(page.get_by_role("status")).to_contain_text("`announce()`, was undone")


def test_undo_redo_and_sync(run, root, server, page, expect, press):
    run.apply()
    page.goto(server.url)
    expect(page.get_by_role("button", name="Redo")).to_be_disabled()
    press("Undo")
    expect(page.locator("dialog blockquote")).to_have_text("Charge a fee")
    press("Undo")
    expect(page.get_by_role("status")).to_contain_text("Undone")
    assert (root / "src/shop.py").read_text() == CODE and not (root / "fee").exists()
    press("Redo", "Redo")
    expect(page.get_by_role("status")).to_contain_text("Redone")
    assert (root / "fee").exists() and run.read("fee") == b"5\n"
    (root / "README").write_text("mine\n")
    press("Sync", "Sync")
    expect(page.get_by_role("status")).to_contain_text("Synced: 1 file")
    assert run.read("README") == b"mine\n"


def test_bisect_goes_to_the_step_that_broke_it(ws, run, server, page, expect, press):
    page.goto(f"{server.url}#{run.id}?view=Changes")
    press("Bisect")
    page.get_by_label("A command that fails now").fill("true")
    press("Bisect")
    expect(page.get_by_role("alert")).to_be_visible()
    page.get_by_label("A command that fails now").fill("test ! -e fee")
    press("Bisect")
    expect(page.locator("#panel h2")).to_contain_text("Step 8")
    assert len(ws._history.store.runs()) == 1


@pytest.mark.namespaces
def test_a_server_opens_as_it_was_at_a_step(ws, server, page, expect, press):
    run = ws.open()
    run.sh(f"echo old >index.html; {sys.executable} -um http.server 8123 --bind 127.0.0.1 &")
    then = run.sh("until curl -s localhost:8123/?first; do sleep 0.05; done; sleep 0.1") and run.head
    run.write("index.html", "new")
    page.goto(f"{server.url}#{run.id}/{then.id}")
    expect(page.locator(".process code")).to_contain_text("http.server 8123")
    expect(page.locator("#panel pre").last).to_contain_text("GET /?first")
    press("Serve port 8123 from this step")
    with page.context.expect_page() as opened:
        page.get_by_role("link", name="as it was at step 2").click()
    expect(opened.value.locator("body")).to_have_text("old")
    assert opened.value.evaluate("[document.referrer, opener]") == ["", None]
    address = urlsplit(opened.value.url)
    assert address.hostname.endswith(".localhost")
    expect(page.locator("#runs button")).to_have_count(1)
    press("Close it")
    until(lambda: len(ws._history.store.runs()) == 1)
    with socket.socket() as probe:
        assert probe.connect_ex(("127.0.0.1", address.port))

    server.api.preview(run.id, then.id, 8123)
    with pytest.raises(sp.ShepherdError, match="came back to listen on port 8124"):
        server.api.preview(run.id, then.id, 8124)
    server.api.close()
    assert len(ws._history.store.runs()) == 1


def test_a_wrapped_run(ws, root, server, page, expect, press):
    shutil.copy(Path(__file__).parents[1] / "integrations/small_agent.py", root / "agent.py")
    with providers.serve([call("bash", command="echo one >log; echo '<b>'out$((2+3))"), "Done."]) as provider:
        Shepherd(ws, provider)("wrap", "--", sys.executable, "-IS", "agent.py", "Write the log")
    page.goto(server.url)
    expect(page.locator("#runs")).to_contain_text("Write the log")
    expect(page.locator("#prompt")).to_have_text("Prompt 1 of 1Write the log")
    page.keyboard.press("/")
    page.keyboard.type("out5")
    page.get_by_role("button").filter(has_text="tool result").click()
    expect(page.locator("#panel pre")).to_have_text(["Done.", "<b>out5"])
    page.keyboard.press("k")  # The step that ran the command has its output too.
    expect(page.locator("h3:text('result of bash') + pre")).to_have_text("<b>out5")
    press("Fork from here", "Fork")
    expect(page.locator("#doing")).to_contain_text(f"shepherd resume {ws.runs()[1].name}")
    page.goto(f"{server.url}#?view=Files&path=log&mode=blame")
    expect(page.locator("td.author")).to_contain_text("Write the log")
    press("Apply", "Apply")
    expect(page.locator("#applied")).to_have_text("applied")
    assert (root / "log").read_text() == "one\n"


def test_the_tokens_and_cache_reuse_of_llama_cpp(ws, server, page, expect, monkeypatch):
    need(llama.available(), llama.MISSING)
    with llama.serve(context=1024) as real:
        for name, value in real.environment.items():
            monkeypatch.setenv(name, value)

        @sp.task
        def chat() -> str:
            return sp.ask("Count: " + "one two " * 30 + "three") + sp.ask("Count: " + "one two " * 30 + "four")

        run = ws.run(chat.options(model="openai-chat:smollm2", settings={"temperature": 0, "max_tokens": 4}))
    used, last = run.usage, next(commit for commit in reversed(run.trace) if commit.usage.input_tokens)
    assert last.usage.cached_tokens > 60 and used.output_tokens
    page.goto(f"{server.url}#{run.id}/{last.id}")
    shown = [f"{used.input_tokens:,}", f"{int(used.reuse * 100)}%", str(used.output_tokens), "unknown"]
    expect(page.locator("#usage dd")).to_contain_text(shown)
    expect(page.locator("#panel")).to_contain_text(f"{last.usage.cached_tokens} of {last.usage.input_tokens} input tokens")


def test_the_cost_of_a_priced_model(ws, server, page, expect):
    ws.run(job.options(model=Scripted([sp.Reply("Done.", usage=sp.Usage(2000, 500, 9, 0, 0.0123))])), ws.repo(), "Go")
    page.goto(server.url)
    expect(page.locator("#usage dd")).to_contain_text(["2,000", "25%", "9", "$0.0123"])


@pytest.fixture(scope="module")
def axe(tmp_path_factory):
    folder = tmp_path_factory.mktemp("axe")
    command = [need(shutil.which("npm"), "npm"), "install", "--silent", "--no-audit", "--ignore-scripts", "--prefix", folder]
    need(subprocess.run([*command, AXE]).returncode == 0, f"{AXE} from npm")
    return (folder / "node_modules/axe-core/axe.min.js").read_text()


@pytest.mark.parametrize(("scheme", "width"), [("light", 1300), ("dark", 390)])
def test_every_view_is_accessible_and_fits(axe, run, root, server, page, expect, press, scheme, width):
    def check():
        expect(page.locator(".waiting, [aria-busy=true]")).to_have_count(0)
        found = page.evaluate("axe.run({resultTypes: ['violations']})")["violations"]
        assert [(one["id"], node["html"], node["failureSummary"]) for one in found for node in one["nodes"]] == []
        assert page.evaluate("document.documentElement.scrollWidth") <= width
        is_cut = "one => one.scrollWidth > one.clientWidth || one.getBoundingClientRect().right > innerWidth"
        assert page.locator("#actions button, #tabs button").evaluate_all(f"all => all.filter({is_cut}).length") == 0

    run.fork(at=2, name="another-way-with-a-long-name").sh("echo 1 >other; false")
    (root / "fee").write_text("6\n")
    page.set_viewport_size({"width": width, "height": 800})
    page.emulate_media(color_scheme=scheme)
    page.goto(f"{server.url}#{run.id}/{run.trace[8].id}?path=src/shop.py&mode=blame&query=fee")
    page.evaluate(axe)
    expect(page.locator(".row.other")).to_have_count(1)
    for view in VIEWS:
        page.get_by_role("tab", name=view).click()
        expect(page.locator(f"#panel[data-tab={view}] h2")).to_be_visible()
        check()
    press("Apply")
    check()
    if width < 700:
        press("Cancel", "Runs")
        check()
        page.get_by_role("button", name="another-way").click()
        expect(page.locator("#name")).to_be_in_viewport()
