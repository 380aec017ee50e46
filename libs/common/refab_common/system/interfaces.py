"""Finds the network interface that has an address. The worker's launcher imports this, so it does without psutil."""

import fcntl
import socket
from contextlib import suppress

SIOCGIFADDR = 0x8915


def interface_with(address: str) -> str | None:
    """Returns the interface of this machine whose first IPv4 address this is. A host name has none."""
    with socket.socket(type=socket.SOCK_DGRAM) as handle:
        for _, name in socket.if_nameindex():
            with suppress(OSError):  # An interface may have no address.
                reply = fcntl.ioctl(handle, SIOCGIFADDR, name.encode().ljust(40, b"\0"))
                if socket.inet_ntoa(reply[20:24]) == address:
                    return name
    return None
