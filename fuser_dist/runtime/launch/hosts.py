"""The address by which the other hosts of a job reach one of them.

Its name will not always do: Debian and Ubuntu resolve a host's own name to 127.0.1.1.
"""

from __future__ import annotations

import fcntl
import json
import socket
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from ipaddress import IPv4Interface, ip_address
from pathlib import Path

from fuser_dist import environment
from fuser_dist.errors import FuserError
from host_ir import Network

# The requests of netdevice(7).
_FLAGS, _ADDRESS, _NETMASK = 0x8913, 0x8915, 0x891B
_IS_RUNNING = 0x40


@dataclass(frozen=True)
class Interface:
    name: str
    address: IPv4Interface


@dataclass(frozen=True)
class Host:
    """Two machines of one name still differ in their addresses."""

    name: str
    interfaces: tuple[Interface, ...]
    """Without loopback, and with that of the default route first."""

    def facing(self, hosts: Iterable[Host]) -> Interface:
        """The interface whose subnet holds most of the other `hosts`.

        An address that another host has too, as every Docker bridge does, leads nowhere.
        """
        others = set(hosts) - {self}
        theirs = [each.address.ip for host in others for each in host.interfaces]
        own = [each for each in self.interfaces if each.address.ip not in theirs]
        if not own:
            raise FuserError(
                f"{self.name} resolves its name to loopback, and has no IPv4 address of its own: "
                "put the address by which the other hosts reach it in its /etc/hosts"
            )
        return max(own, key=lambda each: sum(ip in each.address.network for ip in theirs))


@cache
def this_host() -> Host:
    defaults = _default_routes()
    interfaces = sorted(_interfaces(), key=lambda each: each.name not in defaults)
    return Host(socket.gethostname(), tuple(interfaces))


def address_for(hosts: Sequence[Host]) -> str:
    """This host's, at which all of `hosts` reach it."""
    here = this_host()
    named = (each for each in here.interfaces if each.name == environment.gloo_interface())
    if chosen := next(named, None):
        return str(chosen.address.ip)
    return address_of(here.name) or str(here.facing(hosts).address.ip)


def hosts_of(network: Network, ranks: Sequence[int]) -> list[Host]:
    """Each rank's host. Where they are several, Gloo is told how this one is reached."""
    here = this_host()
    own = json.dumps([here.name, [(each.name, str(each.address)) for each in here.interfaces]])
    hosts = [
        Host(name, tuple(Interface(each, IPv4Interface(address)) for each, address in interfaces))
        for name, interfaces in map(json.loads, network.share("host", own, ranks))
    ]
    # Left to itself, Gloo offers the others whatever this host's name resolves to.
    if len(set(hosts)) > 1 and not environment.gloo_interface() and not address_of(here.name):
        environment.set_defaults({"GLOO_SOCKET_IFNAME": here.facing(hosts).name})
    return hosts


def address_of(name: str) -> str | None:
    """What a name resolves to here, unless that is loopback or nothing."""
    with suppress(socket.gaierror):
        address = str(socket.getaddrinfo(name, None)[0][4][0])
        if not (ip_address(address).is_loopback or ip_address(address).is_link_local):
            return address
    return None


def _default_routes() -> set[str]:
    with suppress(OSError):
        routes = map(str.split, Path("/proc/self/net/route").read_text().splitlines())
        return {interface for interface, destination, *_ in routes if destination == "00000000"}
    return set()


def _interfaces() -> Iterator[Interface]:
    with socket.socket(type=socket.SOCK_DGRAM) as handle:
        for _, name in socket.if_nameindex():
            request = name.encode().ljust(40, b"\0")
            with suppress(OSError):  # It has no IPv4 address.
                flags, ip, mask = (
                    fcntl.ioctl(handle, each, request) for each in (_FLAGS, _ADDRESS, _NETMASK)
                )
                address = IPv4Interface((ip[20:24], socket.inet_ntoa(mask[20:24])))
                if flags[16] & _IS_RUNNING and not address.is_loopback:
                    yield Interface(name, address)
