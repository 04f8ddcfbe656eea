"""In Chromium: the page does what it showed, stays where the reader is, and loses no click."""

import itertools
import re
import threading

import pytest
from support import until

import shepherd as sp
from shepherd.testing import Scripted, call

pytestmark = pytest.mark.slow


@sp.task
def job(repo: sp.GitRepo) -> str:
    """Keep working."""


@pytest.fixture
def working(ws):
    """Starts a scripted agent that takes `ahead` steps at once, and then one each time that `.gate` is released."""
    gate, over, numbers = threading.Semaphore(0), threading.Event(), itertools.count()

    def start(ahead=0, pace=None):
        def model(request):
            number = next(numbers)
            while number >= ahead and not over.is_set() and not gate.acquire(timeout=pace or 0.05) and not pace:
                pass
            return "Done." if over.is_set() else call("write", path="count", content=str(number))

        return ws.start(job.options(model=Scripted(model), max_steps=100_000), ws.repo())

    start.gate = gate
    yield start
    over.set()


def step_shown(page, expect, commit):
    expect(page.locator("#panel h2")).to_have_text(f"Step {commit.step}{commit.id[:8]}")


def test_apply_takes_only_the_head_that_it_showed(ws, root, server, page, expect, press):
    run = ws.open()
    run.write("new", "1")
    page.goto(server.url)
    press("Apply")
    expect(page.locator("dialog li")).to_have_text(["newadded"])
    run.sh("rm README")
    expect(page.get_by_role("dialog")).to_contain_text("The run is now at step 2")
    press("Apply")
    expect(page.get_by_role("status")).to_contain_text("Applied: 1 file")
    assert (root / "new").exists() and (root / "README").exists()


def test_apply_lists_what_it_would_write_after_a_revert(ws, root, server, page, expect, press):
    run = ws.open()
    for name in "abc":
        run.write(name, name)
    run.apply()
    run.revert(1)
    page.goto(server.url)
    press("Apply")
    expect(page.locator("dialog li")).to_have_text(["bdeleted", "cdeleted"])
    press("Apply")
    expect(page.get_by_role("status")).to_contain_text("Applied: 2 files")
    assert sorted(path.name for path in root.glob("?")) == ["a"]


def test_apply_refuses_a_plan_that_the_user_has_outdated(ws, root, server, page, expect, press):
    run = ws.open()
    run.sh("echo 1 >a; echo 2 >b")
    (root / "b").write_text("2\n")
    page.goto(server.url)
    press("Apply")
    expect(page.locator("dialog li")).to_have_text(["aadded"])
    (root / "b").unlink()
    press("Apply")
    expect(page.get_by_role("alert")).to_contain_text("changed since")
    expect(page.locator("dialog li")).to_have_text(["aadded", "badded"])
    assert not (root / "a").exists()


def test_a_revert_can_be_undone_where_a_fork_has_the_old_head(ws, server, page, expect, press):
    run = ws.open(name="main")
    run.write("n", "1")
    head = run.write("n", "2")
    fork = run.fork(name="side")
    fork.write("n", "3")
    run.revert(1)
    page.goto(f"{server.url}#main")
    page.get_by_role("option").filter(has=page.locator(".head.shelved")).click()
    press("Bring main back to here", "Revert")
    expect(page.locator(".head.shelved")).to_have_count(0)
    assert run.head == head and fork.head.step == 3

    run.fork(name="twin")
    run.revert(0)
    expect(page.locator(f"#step-{head.id} .head")).to_have_text(["shelved", "twin"])
    page.locator(f"#step-{head.id}").click()
    press("Bring main back to here", "Revert")
    until(lambda: run.head == head)
    assert ws.get("twin").head == head


def test_the_page_follows_a_tall_run_through_a_pause(working, server, page, expect, press):
    run = working(ahead=30)
    page.goto(server.url)
    expect(page.locator("#panel h2")).to_contain_text("Step 60")
    expect(page.locator("#doing")).to_contain_text("model")
    press("Pause")
    expect(page.locator("#doing")).to_contain_text("Pausing once this ends: model")
    while page.locator("#status").inner_text() != "paused":
        working.gate.release()
        page.wait_for_timeout(100)
    paused_at = run.head.step
    press("Resume")
    working.gate.release(20)
    until(lambda: run.head.step >= paused_at + 40)
    selected = page.get_by_role("option", selected=True)
    until(lambda: selected.get_attribute("id") == f"step-{run.head.id}")
    expect(selected).to_be_in_viewport()

    page.locator("#graph").evaluate("graph => graph.scrollTop = 0")  # The reader's own scrolling is left alone.
    expect(page.locator(f"#step-{run.trace[0].id}")).to_be_in_viewport()
    reached = run.head.step
    working.gate.release(5)
    until(lambda: int(re.search(r"step (\d+)", page.locator("#runs").inner_text())[1]) >= reached + 10)
    expect(page.locator(f"#step-{run.trace[0].id}")).to_be_in_viewport()


def test_pause_shows_while_a_command_runs(ws, server, page, expect, press):
    run = ws.start(job.options(model=Scripted([call("bash", command="sleep 200"), "Done."])), ws.repo())
    page.goto(server.url)
    expect(page.locator("#doing")).to_have_text("$ sleep 200")
    press("Pause")
    expect(page.locator("#doing")).to_have_text("Pausing once this ends: $ sleep 200")
    press("Stop")
    expect(page.locator("#status")).to_have_text("stopped")
    assert run.status == "stopped"


def test_a_double_click_on_resume_only_resumes(working, server, page, expect):
    run = working(pace=0.2).pause()
    asked = []
    page.on("request", lambda request: asked.append(request.url.rpartition("/")[2]))
    page.goto(server.url)
    resume = page.get_by_role("button", name="Resume")
    expect(resume).to_be_enabled()
    box = resume.bounding_box()
    middle = box["x"] + box["width"] / 2, box["y"] + box["height"] / 2
    page.mouse.dblclick(*middle)
    expect(page.locator("#status")).to_have_text("running")
    page.mouse.click(*middle)  # As the second half of a slow one.
    step = run.head.step
    until(lambda: run.head.step > step + 2)
    expect(page.locator("#status")).to_have_text("running")
    assert [name for name in asked if name in ("resume", "pause", "stop")] == ["resume"]


def test_j_and_k_follow_the_history_past_a_fork(ws, server, page, expect):
    run = ws.open(name="main")
    steps = [run.write("n", text) for text in "123"]
    side = run.fork(at=1, name="side").write("n", "side")
    page.goto(f"{server.url}#main/{steps[1].id}")
    step_shown(page, expect, steps[1])
    for key, commit in (("k", steps[0]), ("j", steps[1]), ("ArrowUp", side), ("k", steps[0])):
        page.keyboard.press(key)
        step_shown(page, expect, commit)


def test_live_updates_lose_no_click_and_open_no_file(ws, server, page, expect):
    run, other = ws.open(name="busy"), ws.open(name="idle")
    run.write("folded", "text\n")
    page.goto(f"{server.url}#busy?view=Changes")
    page.locator("summary").filter(has_text="folded").click()

    def click_across_an_update(target):
        target.hover()
        page.mouse.down()
        run.write("n", str(step := run.head.step + 1))
        expect(page.locator(f"[data-run='{run.id}']")).to_contain_text(f"step {step}")
        page.mouse.up()

    click_across_an_update(page.get_by_role("button", name="Say"))
    expect(page.get_by_role("dialog")).to_be_visible()
    page.keyboard.press("Escape")
    expect(page.locator("details[open] .path")).to_have_text(["n"])
    expect(page.locator("details:not([open]) .path")).to_have_text(["folded"])
    click_across_an_update(page.get_by_role("tab", name="Files"))
    expect(page.locator("#panel h2")).to_contain_text("Files after")
    click_across_an_update(page.get_by_role("button", name="src/"))
    expect(page.get_by_role("button", name="app.py")).to_be_visible()
    click_across_an_update(page.locator(f"[data-run='{other.id}']"))
    expect(page.locator("#name")).to_have_text("idle")


def test_compare_starts_from_each_runs_parent(ws, server, page, expect):
    first = ws.open(name="first")
    second, stranger = first.fork(name="second"), ws.open(name="stranger")
    third = second.fork(name="third")
    page.goto(f"{server.url}#second?view=Compare")
    expect(page.get_by_label("Compare with")).to_have_value(first.id)
    page.get_by_label("Compare with").select_option(stranger.id)
    expect(page.locator("#panel h2")).to_have_text("These runs share no step")
    page.locator(f"[data-run='{third.id}']").click()
    expect(page.get_by_label("Compare with")).to_have_value(second.id)


def test_the_page_says_that_a_run_is_applied(ws, root, server, page, expect, press):
    run = ws.open()
    run.write("a", "1")
    page.goto(f"{server.url}#{run.id}?view=Changes")
    expect(page.get_by_role("button", name="Unapply")).to_be_disabled()
    run.apply()
    expect(page.locator("#applied")).to_have_text("applied")
    run.write("a", "2")
    expect(page.locator("#applied")).to_have_text("partly applied")
    press("Unapply", "Unapply")
    expect(page.locator("#applied")).to_have_count(0)
    assert not (root / "a").exists()


def test_the_address_keeps_the_view_and_never_shows_another_run(ws, server, page, expect, press):
    run = ws.open(name="a/b+c")
    first = run.write("src/a b#?.py", "one")
    run.write("src/a b#?.py", "two")
    page.goto(f"{server.url}#a%2Fb+c")
    page.locator(f"#step-{first.id}").click()
    page.get_by_role("tab", name="Files").click()
    press("src/", "a b#?.py")
    expect(page.locator("td.code")).to_have_text("one")
    page.reload()
    expect(page.locator("td.code")).to_have_text("one")
    page.go_back()
    expect(page.get_by_role("button", name="app.py")).to_be_visible()

    for load in (lambda: page.goto(f"{server.url}#nonesuch%"), page.reload):
        load()
        expect(page.get_by_role("heading")).to_have_text("There is no run nonesuch%")
        expect(page.locator("#graph")).to_have_count(0)
    page.goto(f"{server.url}#{run.id}/{ws.open().write('x', 'y').id}")
    expect(page.get_by_role("alert")).to_contain_text("is not a step of a/b+c")


def test_a_long_path_keeps_its_end(ws, server, page, expect):
    ws.open().write("some/rather/long/" * 8 + "end.py", "text")
    page.goto(server.url)
    cut = page.locator("#graph .tail")
    expect(cut).to_have_count(2)
    edges = """one => {
      const box = one.getBoundingClientRect(), text = one.firstChild.getBoundingClientRect();
      return [text.left < box.left, text.right <= box.right + 1];
    }"""
    assert [one.evaluate(edges) for one in cut.all()] == [[True, True]] * 2


def test_a_change_of_line_ends_shows(ws, server, page, expect):
    ws.open().write("README", "hello\r\n")
    page.goto(server.url)
    expect(page.locator("td.code.minus .eol, td.code.plus .eol")).to_have_text(["LF", "CRLF"])


def test_the_graph_is_one_tab_away_and_the_runs_are_one_stop(ws, server, page, expect):
    runs = [ws.open() for _ in range(30)]
    page.goto(server.url)
    expect(page.get_by_role("option")).to_have_count(1)
    page.keyboard.press("Tab")
    page.keyboard.press("Enter")
    expect(page.locator("#graph")).to_be_focused()
    page.get_by_label("Filter runs").focus()
    page.keyboard.press("Tab")
    page.keyboard.press("ArrowDown")
    expect(page.locator("#name")).to_have_text(runs[-2].name)
    page.keyboard.press("Tab")
    expect(page.get_by_role("button", name="Theme")).to_be_focused()
