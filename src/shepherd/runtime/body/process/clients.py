"""Inside a task's process: the model calls of the vendors' SDKs go to the driver.

A body has a dummy for each key. A request that carries it to a vendor's own address is taken from httpx, which the SDKs
and the frameworks above them use, before any socket is made. So the body can still be parked, and needs no network.
"""

import asyncio
import os
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import Any

from shepherd.runtime.body.process.link import Link

KEY = "shepherd-gateway"
_HOSTS = ("api.anthropic.com", "api.openai.com")
_LIBRARIES = ("httpx", "httpx2")


def install(link: Link) -> None:
    os.environ.update(ANTHROPIC_API_KEY=KEY, OPENAI_API_KEY=KEY)
    sys.meta_path.insert(0, _Finder(link))
    for name in sys.modules.keys() & _LIBRARIES:
        _divert(sys.modules[name], link)


class _Finder:
    """Waits for the import, as most bodies never need it."""

    def __init__(self, link: Link) -> None:
        self._link = link

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name) if name in _LIBRARIES else None
        if spec and spec.loader:
            execute = spec.loader.exec_module

            def exec_module(module: ModuleType) -> None:
                execute(module)
                _divert(module, self._link)

            vars(spec.loader)["exec_module"] = exec_module
        return spec


def _is_ours(request: Any) -> bool:
    given = request.headers.get("x-api-key"), request.headers.get("authorization", "").removeprefix("Bearer ")
    return request.url.host in _HOSTS and KEY in given


def _divert(httpx: Any, link: Link) -> None:
    send, send_async = httpx.Client.send, httpx.AsyncClient.send

    def parts(request: Any) -> tuple[str, str, dict[str, str], bytes]:
        return request.method, request.url.path, dict(request.headers), request.content

    def response(request: Any, reply: dict[str, Any]) -> Any:
        status, kind, content = reply["http"]
        # The driver has tried again already, and a second try would be a second step.
        return httpx.Response(
            status, headers={"content-type": kind, "x-should-retry": "false"}, content=content, request=request
        )

    def diverted(client: Any, request: Any, **options: Any) -> Any:
        if not _is_ours(request):
            return send(client, request, **options)
        request.read()
        return response(request, link.request("http", *parts(request)))

    async def diverted_async(client: Any, request: Any, **options: Any) -> Any:
        if not _is_ours(request):
            return await send_async(client, request, **options)
        await request.aread()
        return response(request, await asyncio.wrap_future(link.submit("http", *parts(request))))

    httpx.Client.send, httpx.AsyncClient.send = diverted, diverted_async
