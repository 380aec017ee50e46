"""Finds JTAG probes among the USB devices that sysfs lists.

A *probe* is the USB adapter through which a board is programmed.
"""

from pathlib import Path

from refab_devices.driver import DeviceError
from refab_devices.host import host_path, read_attribute

# A USB-Blaster II changes its product id once it has been given its firmware.
_SAME_MODEL = {"09fb:6010": "09fb:6810"}


def usb_devices() -> dict[tuple[int, int], Path]:
    """Returns the sysfs folder of each USB device, by its bus number and device number."""
    found = {}
    for folder in host_path("/sys/bus/usb/devices").glob("*"):
        bus, number = read_attribute(folder / "busnum"), read_attribute(folder / "devnum")
        if bus and number:
            found[int(bus), int(number)] = folder
    return found


def find_probe(address: str) -> tuple[str, Path]:
    """Returns a probe's current `bus:device` and its folder.

    An address is a serial number, or a USB port like 1-2.4.
    """
    found = [
        (f"{bus}:{number}", folder)
        for (bus, number), folder in usb_devices().items()
        if address in (folder.name, read_attribute(folder / "serial"))
    ]
    if len(found) > 1:
        ports = " or ".join(sorted(folder.name for _, folder in found))
        raise DeviceError(f"several probes have the serial number {address}; give a port as `address`: {ports}")
    if not found:
        raise DeviceError(f"the USB probe {address} is not connected")
    return found[0]


def model_of(folder: Path) -> str:
    """Returns a USB device's `vendor:product` ids, in hex."""
    ids = f"{read_attribute(folder / 'idVendor')}:{read_attribute(folder / 'idProduct')}"
    return _SAME_MODEL.get(ids, ids)
