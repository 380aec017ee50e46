"""Reads what the kernel shows about devices and processes under /sys, /proc and /dev."""

import os
import re
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from uuid import UUID

from refab_common.errors import BadInput
from refab_devices.driver import DeviceError

PCI_ADDRESS = r"[0-9a-f]{4,}:[0-9a-f]{2}:[0-9a-f]{2}\.[0-7]"


def host_path(path: str) -> Path:
    """Returns a path of the host. In a container, REFAB_HOST_ROOT says where the host's folders are mounted."""
    return Path(os.environ.get("REFAB_HOST_ROOT", "/"), path.lstrip("/"))


def read_attribute(path: Path) -> str | None:
    """Returns the text of a small file, or None if it is absent or the kernel refuses the read."""
    try:
        return path.read_bytes().partition(b"\0")[0].decode(errors="replace").strip()
    except OSError:
        return None


def normal_pci_address(address: str) -> str:
    for full in (address.lower(), f"0000:{address.lower()}"):
        if re.fullmatch(PCI_ADDRESS, full):
            return full
    raise BadInput(f"{address!r} is not a PCI address; write it like 0000:17:00.1")


def pci_folder(address: str) -> Path:
    return host_path(f"/sys/bus/pci/devices/{address}")


def device_nodes(folder: Path) -> list[Path]:
    """Returns the nodes under /dev of the device with this sysfs folder, and of its parts."""
    events = (read_attribute(Path(parent, "uevent")) or "" for parent, _, _ in os.walk(folder))
    return sorted(host_path(f"/dev/{name}") for event in events for name in re.findall(r"(?m)^DEVNAME=(.+)", event))


def users_of(pattern: str) -> list[int]:
    """Returns the processes that have a file open or mapped whose path matches the pattern.

    It misses the processes that this user may not inspect.
    """
    users = []
    for process in host_path("/proc").glob("[0-9]*"):
        paths = (read_attribute(process / "maps") or "").splitlines()
        with suppress(OSError):
            for descriptor in (process / "fd").iterdir():
                with suppress(OSError):
                    paths.append(os.readlink(descriptor))
        if any(re.search(pattern, path) for path in paths):
            users.append(int(process.name))
    return sorted(users)


def loaded_uuid(text: str) -> str | None:
    """Returns a card's UUID as images spell it, or None for all zeros, which means a blank region."""
    try:
        uuid = UUID(text)
    except ValueError:
        raise DeviceError(f"the card gives {text[:80]!r} where a UUID should be") from None
    return str(uuid) if uuid.int else None


def wait_until(condition: Callable[[], bool], timeout: float, interval: float = 0.02) -> bool:
    """Polls for a change that the kernel or a daemon makes in the background. Returns whether it came in time."""
    deadline = time.monotonic() + timeout
    while not condition():
        if time.monotonic() > deadline:
            return False
        time.sleep(interval)
    return True
