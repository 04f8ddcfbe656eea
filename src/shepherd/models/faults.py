"""What went wrong with a request: whether to try again and when, and what to tell the user."""

import email.utils
import re
import time
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from shepherd.models.client import Client
from shepherd.models.wire import Broken

_FULL = re.compile(
    r"context[ _](length|window|size|limit)|prompt is too long|input is too long|request_too_large"
    r"|maximum (model|prompt) length|input token count.*exceeds|reduce the length of the messages|token limit exceeded"
    r"|exceeded model token limit|many-image requests|too many images|too much media",
    re.IGNORECASE,
)
_EFFORT = re.compile(r"reasoning[_.]effort|output_config\.effort|effort level|thinking\.type", re.IGNORECASE)
_IMAGES = re.compile(r"(?<![\w-])(input_)?image(s|_url)?(?![\w-])|multi-?modal|output of tool call", re.IGNORECASE)
_STALE = re.compile(r"without sending a response|reset by peer|broken pipe", re.IGNORECASE)
_UNPAID = re.compile(r"insufficient_quota|billing|credit balance", re.IGNORECASE)
_STATUSES = {
    "invalid": 400,
    "BadRequest": 400,
    "context_length": 400,
    "exceed_context": 400,
    "authentication": 401,
    "permission": 403,
}


@dataclass(frozen=True)
class Fault:
    """`full` means that the prompt does not fit. `wait` is what the server asked for, in seconds.

    `stale` is a pooled connection that the server had closed, as llama.cpp does after every stream.
    `images` means that the server refused one, or takes none.
    """

    cause: str
    hint: str = "Resume the run to try again."
    passing: bool = True
    full: bool = False
    stale: bool = False
    wait: float | None = None
    images: bool = False


def of(error: Exception, client: Client, *, has_images: bool) -> Fault:
    if isinstance(error, client.sdk.APITimeoutError):
        return Fault(f"{client.route} did not answer in time", "Resume the run, or raise the model setting `timeout`.")
    if isinstance(error, client.sdk.APIConnectionError):
        hint = f"Check that the server is up, and {client.url_variable}. Then resume the run."
        said = str(error.__cause__ or error).rstrip(".")
        return Fault(f"the connection to {client.route} failed ({said})", hint, stale=bool(_STALE.search(said)))
    if not isinstance(error, Broken | client.sdk.APIError):
        return Fault(f"the reply from {client.url} broke off or cannot be read ({type(error).__name__}: {error})")
    body: Any = error.error if isinstance(error, Broken) else getattr(error, "body", None)
    body = body[0] if isinstance(body, list) and body else body  # As Gemini sends it.
    body = body.get("error", body) if isinstance(body, dict) else body
    body = body if isinstance(body, dict) else {"message": body}
    said, kind = (
        " ".join(str(body.get("message") or error.args[0]).split()),
        f"{body.get('type')} {body.get('code')} {body.get('param')}",
    )
    status = getattr(error, "status_code", 200)
    cause = said if status == 200 else f"HTTP {status}: {said}"
    if status == 200:
        status = _implied_status(kind)
    if status == 401:  # Its text may quote the key.
        return Fault(f"{client.url} did not accept the key (HTTP 401)", f"Set {client.key_variable}, and resume.", False)
    if status == 413 or (status != 429 and _FULL.search(f"{kind} {said}")):
        return Fault(cause, "Shorten the prompt, or choose a model with a larger context window.", False, full=True)
    if status == 402 or _UNPAID.search(kind if status == 429 else f"{kind} {said}"):
        return Fault(cause, "Check the account's credit, and resume the run.", False)
    if has_images and status != 429 and _IMAGES.search(said):  # llama.cpp says so with a 500, and OpenRouter with a 404.
        return Fault(cause, "Check the image, or resume the run with a model that takes images.", False, images=True)
    if status == 404:
        return Fault(cause, f"Check the model's name, and {client.url_variable} ({client.url}). Then resume.", False)
    headers = getattr(getattr(error, "response", None), "headers", {})
    if (status in (408, 409, 429) or status >= 500) and headers.get("x-should-retry") != "false":
        return Fault(cause, wait=_retry_after(headers))
    if _EFFORT.search(f"{kind} {said}"):
        return Fault(cause, "Give the model setting `thinking` a value that this model takes, or none, and resume.", False)
    return Fault(cause, "Fix that and resume the run, or resume it with another model.", False)


def _implied_status(kind: str) -> int:
    """An error in the middle of a stream has no status of its own, only a type or a code, which may be a number."""
    if number := re.search(r"\b[45]\d\d\b", kind):
        return int(number[0])
    return next((code for word, code in _STATUSES.items() if word in kind), 500)


def _retry_after(headers: Mapping[str, str]) -> float | None:
    for name, unit in (("retry-after-ms", 0.001), ("retry-after", 1)):
        if re.fullmatch(r"\d+(\.\d+)?", value := headers.get(name, "").strip()):
            return float(value) * unit
    with suppress(ValueError):
        return max(email.utils.parsedate_to_datetime(value).timestamp() - time.time(), 0)
    return None
