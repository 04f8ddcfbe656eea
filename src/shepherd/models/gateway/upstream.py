"""The providers behind the gateway, and the real keys, which only this process has."""

import os
import re
from collections.abc import Iterable
from typing import NamedTuple

from shepherd.errors import ShepherdError

VENDORS = {"anthropic": "https://api.anthropic.com", "openai": "https://api.openai.com/v1"}
_KEYS = ("ANTHROPIC_API_KEY", "ANTHROPIC_AUTH_TOKEN", "OPENAI_API_KEY")


class Upstream(NamedTuple):
    """`base` is what stands for `/v1`."""

    base: str
    credentials: dict[str, str]


def configured() -> dict[str, Upstream]:
    """Each vendor that has a key or an address in the environment, under its SDK's usual names."""
    keys = {name: os.environ.get(name, "") for name in _KEYS}
    if bad := [name for name, key in keys.items() if not re.fullmatch(r"[!-~]*", key)]:
        raise ShepherdError(f"{bad[0]} holds a space, a line break or another stray character.", "Set it again.")
    key, token, bearer = keys.values()
    credentials = {
        "anthropic": {"authorization": f"Bearer {token}"} if token else {"x-api-key": key},
        "openai": {"authorization": bearer and f"Bearer {bearer}"},
    }
    found = {}
    for vendor, default in VENDORS.items():
        url = os.environ.get(variable := f"{vendor.upper()}_BASE_URL")
        if url and not re.fullmatch(r"https?://[^\s/?#]+[^\s?#]*", url):
            raise ShepherdError(f"{variable} is not a base URL.", "Begin it with http:// or https://, and give no query.")
        headers = {name: value for name, value in credentials[vendor].items() if value}
        if url or headers:
            headers |= _custom_headers("ANTHROPIC_CUSTOM_HEADERS") if vendor == "anthropic" else {}
            found[vendor] = Upstream((url or default).rstrip("/") + "/v1" * (vendor == "anthropic"), headers)
    return found


def _custom_headers(variable: str) -> dict[str, str]:
    """One `Name: value` to a line, as the SDK reads them. They often hold a gateway's key, so the agent never has them."""
    lines = [line.strip() for line in os.environ.get(variable, "").splitlines() if line.strip()]
    if not all(re.fullmatch(r"[\w.-]+ *:[ -~\t]*", line, re.ASCII) for line in lines):
        raise ShepherdError(f"{variable} has a line that is no header.", "Write one `Name: value` on each line.")
    return {name.strip().lower(): value.strip() for name, _, value in (line.partition(":") for line in lines)}


def environment(vendors: Iterable[str], url: str, key: str) -> dict[str, str]:
    """What leads an agent to the gateway. Only a vendor that can be reached gets a key, as agents choose by that."""
    found = dict.fromkeys(("ANTHROPIC_BASE_URL", "ANTHROPIC_API_BASE"), url)
    found |= dict.fromkeys(("OPENAI_BASE_URL", "OPENAI_API_BASE"), f"{url}/v1")
    return found | {f"{vendor.upper()}_API_KEY": key for vendor in vendors}


def without_keys(data: bytes, instead: bytes = b"[key]") -> bytes:
    """`data` less the real keys, and less whatever else looks like a provider's key."""
    for name in _KEYS:
        if len(key := os.environb.get(name.encode(), b"")) >= 8:
            data = data.replace(key, instead)
    return re.sub(rb"(?<![\w-])sk-(?=[\w*-]*\d)[\w*-]{20,}", instead, data)


def holds_key(text: str) -> bool:
    return without_keys(os.fsencode(text)) != os.fsencode(text)
