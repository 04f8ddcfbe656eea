"""Where a network grant lets a connection go. Nothing here touches the network."""

import re
from collections.abc import Sequence
from ipaddress import IPv4Address, IPv6Address, ip_address, ip_network

from shepherd.trace.grants import host_matches

_CARRY_IPV4 = ip_network("64:ff9b::/96"), ip_network("::ffff:0:0:0/96"), ip_network("::/96")
# Clouds hand out credentials at these, which are not link-local.
_METADATA = {ip_address("fd00:ec2::254"), ip_address("100.100.100.200"), ip_address("168.63.129.16")}
_PRIVATE = ip_network("192.0.0.0/24"), ip_network("64:ff9b:1::/48"), ip_network("fec0::/10")
_AUTHORITY = re.compile(r"(?:\[([0-9a-f:.]+)\]|([a-z0-9_-]{1,63}(?:\.[a-z0-9_-]{1,63})*)\.?)(?::(\d{1,5}))?", re.ASCII)


def split(authority: str, default: int = 0) -> tuple[str, int] | None:
    """The name and the port of `name`, `name:port` or `[address]:port`. `None` if it is none of those."""
    match = _AUTHORITY.fullmatch(authority.lower()) if len(authority) < 300 else None
    port = int(match[3] or default) if match else 0
    return (match[1] or match[2], port) if match and 0 < port < 65536 else None


def join(name: str, port: int) -> str:
    return f"[{name}]:{port}" if ":" in name else f"{name}:{port}"


def kind(address: str) -> str:
    """`"public"`, `"private"`, `"loopback"` or `"link-local"`."""
    ip: IPv4Address | IPv6Address = ip_address(address.partition("%")[0])
    if isinstance(ip, IPv6Address) and int(ip) > 1:
        carried = IPv4Address(int(ip) & 0xFFFFFFFF) if any(ip in network for network in _CARRY_IPV4) else None
        ip = ip.ipv4_mapped or ip.sixtofour or carried or ip
    if ip.is_loopback or ip.is_unspecified:
        return "loopback"
    if ip.is_link_local or ip in _METADATA:
        return "link-local"
    return "public" if ip.is_global and not ip.is_multicast and not any(ip in net for net in _PRIVATE) else "private"


def granted(hosts: Sequence[str], name: str, port: int) -> bool:
    return name in hosts or any(host_matches(join(name, port), pattern) for pattern in hosts)


def refusal(hosts: Sequence[str], name: str, port: int, address: str | None = None) -> str | None:
    """Why `hosts` does not allow `name`, which resolved to `address`, or `None` if it does.

    No wildcard leads to an address that is not public. A name that is spelled out may lead to a private
    one, as a company's own do, but not to this machine or its cloud: whoever owns a name picks its address.
    """
    if not granted(hosts, name, port):
        return "it is not in the Network grant"
    if address is None or (found := kind(address)) == "public":
        return None
    exact = [pattern for pattern in hosts if not pattern.startswith("*")]
    local = name == "localhost" or name.endswith(".localhost")
    if granted(exact, address, port) or (
        granted(exact, name, port) and (found == "private" or (local and found == "loopback"))
    ):
        return None
    return f"{address} is a {found} address that the Network grant does not name"
