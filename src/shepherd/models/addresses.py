"""How a model's server is reached: directly, or through the proxy that the environment names."""

import ipaddress
from urllib.parse import urlsplit
from urllib.request import getproxies_environment, proxy_bypass


def is_loopback(url: str) -> bool:
    """A proxy's loopback is not the user's, so such a server is always asked directly."""
    host = urlsplit(url).hostname or ""
    try:
        address = ipaddress.ip_address(host)
    except ValueError:
        return host == "localhost" or host.endswith(".localhost")
    return address.is_loopback or address.is_unspecified


def direct(url: str) -> dict[str, None]:
    """The `mounts` of an HTTP client that takes no proxy to `url` if that is on loopback, and is otherwise as usual."""
    return {f"all://{urlsplit(url).netloc.rpartition('@')[2]}": None} if is_loopback(url) else {}


def route(url: str) -> str:
    """`url` for a message, with the variable that sends it through a proxy. Its value may hold a password."""
    parts, proxies = urlsplit(url), getproxies_environment()
    scheme = next((scheme for scheme in (parts.scheme, "all") if scheme in proxies), None)
    if scheme is None or is_loopback(url) or proxy_bypass(parts.netloc):
        return url
    return f"{url} (through the proxy in {scheme}_proxy)"
