"""Steering a run that another process drives. Requests and replies pass through the store."""

import json
import time
from contextlib import suppress
from typing import Any

from shepherd.errors import ShepherdError
from shepherd.runtime.engine.driver import REQUESTS, Driver, Retired
from shepherd.runtime.tasks.handlers import installed
from shepherd.store.holders import Waiting
from shepherd.store.store import Store
from shepherd.trace import effects
from shepherd.trace.commit import Commit
from shepherd.trace.outcomes import Failed, as_list

_TAKEN = ""  # The reply while a request is being carried out.
_BY_HAND = {
    kind.kind: kind for kind in (effects.Shell, effects.ReadFile, effects.WriteFile, effects.EditFile, effects.Merge)
}


class Unheard(Exception):
    """The other process let go of the run before it took the request."""


def _encode(value: Any) -> Any:
    if isinstance(value, bytes):
        return {"$bytes": value.decode("latin-1")}
    return {"$commit": value.id} if isinstance(value, Commit) else {"$effect": value.kind, **vars(value)}


def _loads(store: Store, text: str) -> Any:
    def decode(data: dict[str, Any]) -> Any:
        if "$effect" in data:
            return _BY_HAND[data.pop("$effect")](**data)
        if "$bytes" in data:
            return data["$bytes"].encode("latin-1")
        return store.commit(data["$commit"]) if "$commit" in data else data

    return json.loads(text, object_hook=decode)


def send(store: Store, run: str, verb: str, arguments: tuple[Any, ...]) -> Any:
    request = json.dumps([verb, arguments], default=_encode)
    with store.db.transaction():
        store.db.query("INSERT INTO orders (run, request) VALUES (?,?)", run, request)
        [(number,)] = store.db.query("SELECT last_insert_rowid()")
    waiting = Waiting(store.lock(run).path, "this run")
    try:
        while True:
            waiting.check()
            held = store.lock(run).taken()
            if not held:
                store.db.query("DELETE FROM orders WHERE id=? AND reply IS NULL", number)
            if not (rows := store.db.query("SELECT reply FROM orders WHERE id=?", number)):
                raise Unheard
            if reply := rows[0][0]:
                answer = _loads(store, reply)
                if "error" in answer:
                    raise Failed(*answer["error"]).exception()
                if "unheard" in answer:
                    raise Unheard
                return answer["value"]
            if not held and not store.lock(f"order-{number}").taken():
                if not store.db.query("SELECT reply FROM orders WHERE id=?", number)[0][0]:
                    raise ShepherdError(f"The process that drove the run ended during `{verb}`.", "See `shepherd log`.")
            time.sleep(0.005)
    finally:
        with suppress(ShepherdError):
            store.db.query("DELETE FROM orders WHERE id=?", number)


def waiting(store: Store) -> list[tuple[int, str]]:
    return store.db.query("SELECT id, run FROM orders WHERE reply IS NULL ORDER BY id")


def answer(store: Store, number: int, driver: Driver) -> None:
    installed.set(())  # The sender is in no `sp.handle` block of this process.
    lock = store.lock(f"order-{number}")  # Tells the sender that a reply is still to come.
    if not lock.acquire(wait=False):
        return
    try:
        with store.db.transaction():
            rows = store.db.query("SELECT request FROM orders WHERE id=? AND reply IS NULL", number)
            store.db.query("UPDATE orders SET reply=? WHERE id=? AND reply IS NULL", _TAKEN, number)
        if not rows:
            return
        answer: dict[str, Any]
        try:
            verb, arguments = _loads(store, rows[0][0])
            if verb not in REQUESTS:
                raise ShepherdError(f"The process that drives this run cannot `{verb}`.", "Upgrade its Shepherd.")
            answer = {"value": REQUESTS[verb](driver, *arguments)}
        except Retired:
            answer = {"unheard": True}
        except Exception as error:
            answer = {"error": as_list(Failed.of(error))}
        store.db.query("UPDATE orders SET reply=? WHERE id=?", json.dumps(answer, default=_encode), number)
    finally:
        lock.release(remove=True)
