"""The official SDKs, which carry requests and hold the keys. Importing one takes a second, so that waits for a call."""

import importlib
import json
import os
import re
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache
from typing import Any
from urllib.parse import urlsplit

from shepherd.errors import ShepherdError
from shepherd.models import addresses
from shepherd.models.wire import Json

_making = threading.Lock()


class Client:
    def __init__(self, vendor: str) -> None:
        self.key_variable, self.url_variable = f"{vendor.upper()}_API_KEY", f"{vendor.upper()}_BASE_URL"
        self.reached = False
        url = os.environ.get(self.url_variable)
        if url is not None and not re.fullmatch(r"https?://[^\s/]+\S*", url):
            raise ShepherdError(f"{self.url_variable} is not a URL.", "Begin it with http:// or https://, or unset it.")
        given = {name: os.environ.get(name, "") for name in (self.key_variable, f"{vendor.upper()}_AUTH_TOKEN")}
        if bad := [name for name, key in given.items() if not re.fullmatch(r"[!-~]*", key)]:
            raise ShepherdError(f"{bad[0]} holds a space, a line break or another stray character.", "Set it again.")
        try:
            self.sdk: Any = importlib.import_module(vendor)
        except ImportError as error:
            raise ShepherdError(f"The {vendor} package cannot be imported: {error}.", f"pip install -U {vendor}") from None
        self._client = self._connect(vendor, url)
        self.url = re.sub(r"//[^/]*@|\?.*", lambda part: "//" * (part[0][0] == "/"), str(self._client.base_url)).rstrip("/")
        self.route = addresses.route(self.url)
        self._secrets = [*given.values(), urlsplit(url or "").password or ""]

    def _connect(self, vendor: str, url: str | None) -> Any:
        make = self.sdk.Anthropic if vendor == "anthropic" else self.sdk.OpenAI
        options: Json = {"max_retries": 0}
        try:
            if url and addresses.is_loopback(url):
                options["http_client"] = self.sdk.DefaultHttpxClient(mounts=addresses.direct(url))
            if vendor == "anthropic" or os.environ.get(self.key_variable):
                client = make(**options)
                if vendor == "anthropic" and client.api_key:  # Older SDKs would send the token too.
                    client.auth_token = None
                if any(getattr(client, source, None) for source in ("api_key", "auth_token", "credentials")):
                    return client
            if url:  # A server of one's own often wants no key, but the SDKs insist on one.
                return make(**options, api_key="none")
        except Exception as error:
            cause = f"The {vendor} client cannot be set up ({type(error).__name__})."
            raise ShepherdError(cause, f"Check the {vendor.upper()}_* and proxy variables.") from None
        hint = f"Set it, or point {self.url_variable} at a server of your own. Then resume the run."
        raise ShepherdError(f"{self.key_variable} is not set.", hint)

    def post(self, path: str, body: Json, timeout: float, headers: dict[str, str]) -> Any:
        return self._client.post(path, cast_to=object, body=_encodable(body), options=self._options(timeout, headers))

    @contextmanager
    def stream(self, path: str, body: Json, timeout: float, headers: dict[str, str]) -> Iterator[Iterator[Json]]:
        """Events as plain dicts. The SDKs' typed models would add fields to what must go back unchanged."""
        options, kind = self._options(timeout, headers), self.sdk.Stream[object]
        with self._client.post(
            path, cast_to=object, body=_encodable(body), options=options, stream=True, stream_cls=kind
        ) as got:
            if got.response.headers.get("content-type", "").startswith(("application/json", "text/html")):
                hint = f'Check {self.url_variable}. If the server cannot stream, use settings={{"stream": False}}.'
                raise ShepherdError(f"{self.url} did not answer with a stream.", hint)
            yield got

    def _options(self, timeout: float, headers: dict[str, str]) -> Json:
        return {"timeout": self.sdk.Timeout(timeout, connect=min(timeout, 10)), "headers": headers}

    def without_keys(self, text: str) -> str:
        for secret in self._secrets:
            text = text.replace(secret, "[key]") if len(secret) >= 8 else text
        return re.sub(r"\bsk-[\w*.-]{8,}", "[key]", text)


def _encodable(body: Json) -> Any:
    """A name that was not UTF-8 on disk holds lone surrogates."""
    return json.loads(json.dumps(body, ensure_ascii=False).encode(errors="replace"))


@lru_cache(maxsize=8)
def _shared(vendor: str, environment: object, process: int) -> Client:
    return Client(vendor)


def connect(provider: str) -> Client:
    """One pool of connections for as long as the provider's variables stay the same."""
    vendor = provider.partition("-")[0]
    environment = frozenset(pair for pair in os.environ.items() if pair[0].startswith(vendor.upper()))
    with _making:
        return _shared(vendor, environment, os.getpid())
