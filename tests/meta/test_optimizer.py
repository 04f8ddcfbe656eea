"""The optimizer, on a scripted model that does what an instruction's key words say."""

import importlib.util
import json

import pytest
from support import need

import shepherd as sp
from shepherd import task
from shepherd.meta import Edit, examples, optimize
from shepherd.testing import Scripted, call


def answer(request):
    text = request.messages[0].text
    for word, change in {"strip": str.strip, "upper": str.upper, "first": lambda text: text[:1]}.items():
        text = change(text) if word in request.system else text
    return sp.Reply(text, usage=sp.Usage(10, 0, 1))


@task(instruction="Copy.")
def tidy(text: str) -> str:
    return sp.ask(text)


@task(instruction="Copy.")
def shout(text: str) -> str:
    return sp.ask(text)


@task
def by_code(text: str) -> str:
    return text.upper()


@task
def pipeline(text: str) -> str:
    return shout(tidy(text))


TRAIN = [{"text": text, "want": text.upper()} for text in ("a", "OK")]
HELD = [{"text": "bc", "want": "BC"}]


def exact(example, run):
    return run.result == example["want"]


def proposing(*edits):
    return lambda brief: edits[len(brief.tried) - 1] if len(brief.tried) <= len(edits) else None


def search(ws, proposer, model=None, **options):
    workflow = pipeline.options(model=model or Scripted(answer))
    return optimize(ws, workflow, TRAIN, exact, **{"held_out": HELD, "proposer": proposer} | options)


def test_it_keeps_only_an_edit_that_mends_and_pays_only_for_what_edits_reach(ws):
    model = Scripted(answer)
    edits = Edit("nope", "x"), *[Edit("tidy", "strip")] * 2, Edit("shout", "upper first"), Edit("shout", "upper")
    found = search(ws, proposing(*edits), model)
    assert [one.verdict[:18] for one in found.candidates] == [
        "baseline",
        "invalid: The workf",
        "mended 0, broke 0",
        "mended 0, broke 0",
        "mended 1, broke 1",
        "kept",
    ]
    assert (found.before, found.after) == (0, 1) and found.diff.splitlines()[-2:] == ["-Copy.", "+upper"]
    assert (found.calls, found.tokens) == (len(model.calls), 11 * len(model.calls)) == (17, 187)
    assert found.task("new") == "NEW"


def test_held_out_examples_choose_nothing_and_so_can_show_a_loss(ws):
    found = search(ws, proposing(Edit("shout", "upper")), held_out=[{"text": "bc", "want": "bc"}])
    assert found.diff and (found.before, found.after, found.improved) == (1, 0, False)


def test_a_model_proposes_from_failed_traces_and_never_sees_held_out_examples(ws):
    proposer = Scripted([call("finish", result={"task": "shout", "replacement": "by_code"})])
    found = search(ws, proposer, choices=[by_code])
    read = proposer.calls[0].messages[0].text
    assert "[shout] asked: a -> a" in read and "bc" not in read
    assert found.after == 1 and "+task: by_code" in found.diff and found.tokens is None


def test_a_model_and_its_settings_are_edited(ws):
    loud = Scripted(lambda request: request.messages[0].text.upper() * request.settings["seed"], name="loud")
    found = search(ws, proposing(Edit("tidy", model="loud", settings={"seed": 1})), choices=[loud])
    assert found.after == 1 and "+model: loud\n+seed: 1\n" in found.diff


def test_it_stops_within_its_budget_and_resumes_without_paying_twice(ws, root, tmp_path):
    model, journal = Scripted(answer), tmp_path / "journal"
    proposer = proposing(Edit("tidy", "strip"), Edit("shout", "upper"))
    first = search(ws, proposer, model, max_calls=12, journal=journal)
    assert first.after == 0 and first.calls == len(model.calls) == 8
    with journal.open("a") as file:
        file.write('["half a li')
    with sp.workspace(root) as other:
        second = search(other, proposer, model, journal=journal)
        assert second.after == 1 and second.calls == len(model.calls) == 15
        with pytest.raises(sp.ShepherdError, match="not the journal of this search"):
            search(other, proposer, journal=journal, seed=1)


def test_an_edit_that_makes_runs_longer_is_cut_at_the_budget(ws, tmp_path):
    @task
    def insist(text: str) -> str:
        return [sp.ask(f"{text}{number}") for number in range(4)] and text.upper()

    model, proposer = Scripted(answer), proposing(Edit("shout", replacement="insist"))
    options = {"choices": [insist], "journal": tmp_path / "journal"}
    found = search(ws, proposer, model, max_calls=12, **options)
    assert found.calls == len(model.calls) == 10 and len(found.candidates) == 1
    found = search(ws, proposer, model, **options)
    assert found.after == 1 and found.calls == len(model.calls)
    with pytest.raises(sp.Exhausted, match="one run of each example"):
        search(ws, proposer, model := Scripted(answer), max_calls=3)
    assert len(model.calls) == 3


def test_a_resume_tries_again_what_an_outage_ended(ws, tmp_path, caplog):
    class Flaky:
        name, down, calls = "flaky", "", 0

        def complete(self, request):
            if request.system == self.down:
                raise sp.ShepherdError("503")
            self.calls += 1
            return answer(request)

    model, edit = Flaky(), Edit("shout", "upper")
    options = {"model": model, "journal": tmp_path / "journal"}
    model.down = "Copy."
    with pytest.raises(sp.ShepherdError, match="503"):
        search(ws, proposing(edit), **options)
    model.down = "upper"
    assert search(ws, proposing(edit), **options).after == 0 and "scores 0: 503" in caplog.text
    model.down = ""
    found = search(ws, proposing(edit), **options)
    assert (found.after, found.calls) == (1, model.calls)


def test_what_no_edit_mends_is_an_error(ws, root):
    with pytest.raises(sp.ShepherdError, match="needs a model"):
        optimize(ws, pipeline, TRAIN, exact)
    with pytest.raises(sp.ShepherdError, match="Example 2 has no `text`"):
        optimize(ws, pipeline, [TRAIN[0], {}], exact)
    with pytest.raises(sp.ShepherdError, match="0 examples to learn from"):
        optimize(ws, pipeline, HELD, exact)
    with pytest.raises(sp.ShepherdError, match="not the journal"):
        search(ws, None, journal=root / "README")
    for wrong in ({"max_calls": "9"}, {"proposer": 3}):
        with pytest.raises(sp.ShepherdError, match="is not a"):
            search(ws, **{"proposer": None} | wrong)
    assert (root / "README").read_text() == "hello\n"


def test_cells_of_a_table_become_typed_arguments(ws, tmp_path):
    @task
    def add(repo: sp.GitRepo, numbers: list[int], more: int = 1) -> int:
        return sum(numbers) + more

    (table := tmp_path / "sums.csv").write_text('Numbers,More,Want\n"[1, 2]",,4\n[5],2,7\n')
    found = optimize(ws, add, table, lambda row, run: run.result == int(row["want"]), arguments={"repo": ws.repo()})
    assert found.before == 1 and len(found.candidates) == 1


@pytest.mark.parametrize(
    ("rows", "said"), [("a,1.000\nb,2\n", "thousands or decimals"), ("a,5\nb,7\nTotal,12\n", "line 4.*row of totals")]
)
def test_an_ambiguous_table_is_refused(ws, tmp_path, rows, said):
    @sp.task
    def count(repo: sp.GitRepo, item: str, number: int) -> int:
        return number

    (table := tmp_path / "counts.csv").write_text(f"item,number\n{rows}")
    with pytest.raises(sp.ShepherdError, match=said):
        optimize(ws, count, table, lambda row, run: 1, arguments={"repo": ws.repo()})
    assert ws.runs() == []


@pytest.mark.slow
def test_the_plot_is_drawn(ws, tmp_path):
    need(importlib.util.find_spec("matplotlib"), "Matplotlib")
    search(ws, proposing(Edit("shout", "upper"))).plot(tmp_path / "score.svg")
    assert "held-out score" in (tmp_path / "score.svg").read_text()


ROWS = [{"text": "a, é", "want": "1"}, {"text": "b\nc", "want": "2"}]
TABLE = 'text,want\n"a, é",1\n"b\nc",2\n'


@pytest.mark.parametrize(
    "data",
    [
        TABLE.encode(),
        TABLE.replace("\n", "\r\n").encode("utf-8-sig"),
        'text\twant\na, é\t1\n"b\nc"\t2'.encode("utf-16"),
        'Examples;;\n\n Text ;WANT;\na, é;1;\n;;\n"b\nc";2;\n'.encode(),
        "\n\n".join(map(json.dumps, ROWS)).encode("utf-8-sig"),
        json.dumps(ROWS, indent=2).encode(),
    ],
)
def test_examples_are_read_however_they_were_saved(tmp_path, data):
    (path := tmp_path / "examples").write_bytes(data)
    assert examples.load(path, ["text"]) == ROWS


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"text,want\na,b,c\n", "line 2, has 3 cells"),
        (b'text,want\n"a,b\n', "cannot be read"),
        (b"text,want\na,1\n,1\n", "line 3, has no text"),
        (b"text,text\na,b\n", "two columns"),
        (b"input\na\n", "no header"),
        (b"text\ncaf\xe9\n", "line 2, is not UTF-8"),
        (b'{"text": 1}\n{"text"\n', "is not JSON"),
        (b'{"text": 1}\n7\n', "line 2, holds 7"),
    ],
)
def test_a_bad_file_of_examples_is_named_with_its_line(tmp_path, data, cause):
    (path := tmp_path / "examples").write_bytes(data)
    with pytest.raises(sp.ShepherdError, match=cause):
        examples.load(path, ["text"])
