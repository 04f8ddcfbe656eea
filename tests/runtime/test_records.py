"""A run's record, its status, and what the driver holds for it."""

import gc
import weakref

import pytest
from support import until

import shepherd as sp
from shepherd.errors import Invalid, NoSuchStep, Unavailable
from shepherd.runtime.verbs.declaration import VERBS
from shepherd.store.runs import RunInfo
from shepherd.testing import Scripted


@sp.task
def ask_once(repo: sp.GitRepo, model: object) -> str:
    return sp.ask("Hello?", model=model)


@pytest.mark.parametrize("result", [0, "", [], False, {"a": 1}])
def test_metadata_survives_the_store_with_keys_of_a_later_release(result):
    data = {"start": "s", "from": {"run": "r", "commit": "c", "how": "fork"}, "result": result, "later": {"key": 1}}
    info = RunInfo.from_json(data)
    assert (info.source.how, info.result) == ("fork", result) and info.to_json() == data


def test_a_status_changes_only_as_the_table_allows(ws):
    run = ws.open()
    with pytest.raises(sp.ShepherdError, match="is open, and cannot become finished"):
        ws._history.store.set_status(run.id, "finished")
    assert run.status == "open"


@pytest.mark.parametrize(
    ("name", "kind"),
    {
        "shepherd.runtime.values:Invalid": Invalid,
        "shepherd.runtime.line:NoSuchStep": NoSuchStep,
        "shepherd.sandbox.launcher:Unavailable": Unavailable,
    }.items(),
)
def test_an_error_that_moved_keeps_its_recorded_name(name, kind):
    assert type(sp.Failed(name, "why").exception()) is kind and sp.Failed.of(kind("why")).error == name


def test_stop_waits_for_the_runs_lock(ws):
    run, store = ws.prepare(ask_once, ws.repo(), None), ws._history.store
    held, write = [], store.set_status
    store.set_status = lambda *args, **kwargs: held.append(store.lock(run.id).taken()) or write(*args, **kwargs)
    assert run.stop().status == "stopped" and held == [True]


def test_what_a_body_was_given_is_let_go_with_its_run(ws, monkeypatch):
    monkeypatch.setenv("SHEPHERD_PARKED_MB", "0")
    run = ws.run(ask_once, ws.repo(), model := Scripted(["Hi."]))
    assert run.result == "Hi."
    gone = weakref.ref(model)
    run.discard()
    del run, model
    assert until(lambda: gc.collect() >= 0 and gone() is None)  # The task's thread may still be ending.


def test_every_member_of_a_run_is_a_verb_or_is_kept_from_bodies():
    members = {name for name in dir(sp.Run) if not name.startswith("_")}
    members = {name.removesuffix("_async") for name in members}  # Each calls its plain form.
    assert members - VERBS.keys() == {
        "name",
        "trace",
        "events",
        "bisect",
        "blame",
        "prompts",
        "redo",
        "sync",
        "undo",
        "apply",
        "unapply",
        "processes",
        "logs",
        "forward",
        "export",
    }
