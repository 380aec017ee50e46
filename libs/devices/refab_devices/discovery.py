"""Turns what the cluster file says about a node's FPGAs into the list of devices that its worker drives.

A device's *type* is the name that says which images fit it.
"""

from refab_common.contracts.cluster import DeviceConfig, NodeConfig
from refab_common.errors import BadInput
from refab_devices.driver import DeviceError, Driver, driver_class


def resolve_devices(node: NodeConfig) -> tuple[DeviceConfig, ...]:
    """Returns the listed devices, and then the other cards of the drivers under `discover`. Each has a type."""
    devices = [resolve_device(device) for device in node.devices]
    for driver in dict.fromkeys(node.discover):
        listed = {device.address for device in devices if device.driver == driver}
        devices += [_require_type(card) for card in discovering_driver(driver).discover() if card.address not in listed]
    names: set[str] = set()
    cards: dict[tuple[str, str], str] = {}
    for device in devices:
        if device.name in names:
            raise BadInput(f"node {node.name} has two devices called {device.name}; rename the listed one")
        names.add(device.name)
        if device.address and (other := cards.setdefault((device.driver, device.address), device.name)) != device.name:
            raise BadInput(f"devices {other} and {device.name} are both the card at {device.address}; remove one")
    return tuple(devices)


def resolve_device(device: DeviceConfig) -> DeviceConfig:
    """Checks a listed device, and discovers its type and address if they were left out."""
    try:
        kind = driver_class(device.driver)
        complete = kind.completed(kind.checked(device))
    except (BadInput, DeviceError) as error:
        raise type(error)(f"device {device.name}: {error}") from None
    return _require_type(complete)


def discovering_driver(name: str) -> type[Driver]:
    kind = driver_class(name)
    if not kind.discovers:
        raise BadInput(f"the {name} driver cannot discover cards; list them under `devices`")
    return kind


def _require_type(device: DeviceConfig) -> DeviceConfig:
    if not device.type:
        raise BadInput(
            f"the {device.driver} card at {device.address} has no known type; list it under `devices` with a `type`"
        )
    return device
