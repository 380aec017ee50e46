"""Finds the TCP ports on which a job's own processes listen, and connects to one of them.

It reads /proc itself, because psutil does not give a socket's inode, which is what tells two listeners apart.
"""

import os
import socket
import struct
from contextlib import suppress
from ipaddress import IPv4Address, IPv6Address, ip_address
from typing import NamedTuple

import psutil

from refab_common.errors import Refused

LISTEN = "0A"
"""The state of a listening socket in /proc/net/tcp."""
CONNECT_SECONDS = 3.0
LOOPBACK_V4, LOOPBACK_V6 = IPv4Address("127.0.0.1"), IPv6Address("::1")

Address = IPv4Address | IPv6Address


class Listener(NamedTuple):
    address: Address
    port: int
    inode: int


def listening_ports(launcher: int) -> list[int]:
    """The job's processes are the descendants of its launcher. This call blocks."""
    own = _socket_inodes(launcher)
    return sorted({listener.port for listener in _listeners() if listener.inode in own})


def connect(launcher: int, job: str, port: int) -> socket.socket:
    """Connects to the job's port, at an address where no other process could get the connection. This call blocks."""
    listeners, own = _listeners(port), _socket_inodes(launcher)
    addresses = [address for one in listeners if one.inode in own for address in _addresses_of(one)]
    if not addresses:
        raise Refused(f"job {job} does not listen on port {port}")
    problem = "a process outside the job listens on it too"
    for address in addresses:
        if not (receivers := _receivers(listeners, address)) <= own:
            continue
        try:
            # Binding to the same address fails unless it is this machine's. A job can listen on one that is not.
            connection = socket.create_connection((str(address), port), CONNECT_SECONDS, (str(address), 0))
        except OSError as error:
            problem = error.strerror or "it accepts no more connections"
            continue
        # The job may have given up the port since the check. A server for one client stops listening, which is fine.
        if _receivers(_listeners(port), address) <= receivers:
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            return connection
        connection.close()
    raise Refused(f"cannot connect to port {port} of job {job}: {problem}")


def _addresses_of(listener: Listener) -> list[Address]:
    if not listener.address.is_unspecified:
        return [listener.address]
    return [LOOPBACK_V4] if listener.address.version == 4 else [LOOPBACK_V6, LOOPBACK_V4]


def _receivers(listeners: list[Listener], address: Address) -> set[int]:
    """The inodes of the listeners to which the kernel could give a connection to this address."""
    exact = {one.inode for one in listeners if one.address == address}
    wildcards = [one for one in listeners if one.address.is_unspecified]
    of_same_version = {one.inode for one in wildcards if one.address.version == address.version}
    of_both_versions = {one.inode for one in wildcards if one.address.version == 6}
    return exact or of_same_version or of_both_versions


def _listeners(port: int | None = None) -> list[Listener]:
    found = []
    for path in ("/proc/net/tcp", "/proc/net/tcp6"):
        with suppress(FileNotFoundError), open(path) as table:  # A kernel may lack IPv6.
            for line in table:
                _, local, _, state, _, _, _, _, _, inode, *_ = line.split()
                if state == LISTEN:
                    address, _, number = local.partition(":")
                    found.append(Listener(_parse_address(address), int(number, 16), int(inode)))
    return [listener for listener in found if port in (None, listener.port)]


def _parse_address(text: str) -> Address:
    """The kernel prints an address as 32-bit words in the machine's byte order."""
    words = [int(text[start : start + 8], 16) for start in range(0, len(text), 8)]
    address = ip_address(struct.pack(f"={len(words)}I", *words))
    return (address.ipv4_mapped or address) if isinstance(address, IPv6Address) else address


def _socket_inodes(launcher: int) -> set[int]:
    inodes = set()
    with suppress(psutil.Error):
        for process in psutil.Process(launcher).children(recursive=True):
            with suppress(OSError), os.scandir(f"/proc/{process.pid}/fd") as descriptors:
                for descriptor in descriptors:
                    with suppress(OSError):
                        if (target := os.readlink(descriptor)).startswith("socket:["):
                            inodes.add(int(target.removeprefix("socket:[").removesuffix("]")))
    return inodes
