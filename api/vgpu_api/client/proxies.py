"""Chooses the proxy from the environment, by the rules of Go, and so of kubectl."""

import ipaddress
import os
import re
import urllib.parse

_Address = ipaddress.IPv4Address | ipaddress.IPv6Address


def for_server(server: str) -> str | None:
    url = urllib.parse.urlsplit(server)
    proxy = _variable(f"{url.scheme}_proxy")
    host, port = url.hostname or "", url.port or (443 if url.scheme == "https" else 80)
    address = _address(host)
    if not proxy or host == "localhost" or (address and address.is_loopback):
        return None
    entries = _variable("no_proxy").lower().split(",")
    if any(_covers(entry.strip(), host, port) for entry in entries):
        return None
    return proxy if "://" in proxy else f"http://{proxy}"


def _variable(name: str) -> str:
    return os.environ.get(name.upper()) or os.environ.get(name, "")


def _covers(entry: str, host: str, port: int) -> bool:
    if entry == "*":
        return True
    address = _address(host)
    if "/" in entry:
        try:
            return address is not None and address in ipaddress.ip_network(entry, strict=False)
        except ValueError:
            return False
    if with_port := re.fullmatch(r"(\[.*\]|[^:]*):(\d*)", entry):
        if with_port[2] not in ("", str(port)):
            return False
        entry = with_port[1].strip("[]")
    if address:
        return address == _address(entry)
    if entry.startswith((".", "*.")):
        return host.endswith(entry.removeprefix("*"))
    return bool(entry) and f".{host}".endswith(f".{entry}")


def _address(text: str) -> _Address | None:
    try:
        address = ipaddress.ip_address(text)
    except ValueError:
        return None
    return getattr(address, "ipv4_mapped", None) or address
