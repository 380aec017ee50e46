"""Enables, finds and disables the SR-IOV virtual functions of a PCI card, through sysfs.

A *virtual function* is an additional PCI device that a card creates, so that one job can be given one instance of an
image's function. VFIO is the kernel driver that hands such a device to a process.
"""

import re
from contextlib import suppress
from pathlib import Path

from refab_common.contracts.base import Model
from refab_common.contracts.cluster import DeviceConfig
from refab_common.contracts.resources import Image, VirtualFunctionNames
from refab_common.errors import BadInput
from refab_common.system.atomic_files import write_atomically
from refab_devices.driver import DeviceError, VirtualFunction
from refab_devices.host import (
    device_nodes,
    host_path,
    normal_pci_address,
    pci_folder,
    read_attribute,
    users_of,
    wait_until,
)

SETTLE_SECONDS = 10.0
"""How long sysfs may take to show what was asked for. A kernel driver may bind after the write has returned."""

_VFIO_SHARED_NODES = ("/dev/vfio/vfio", "/dev/iommu")


class _Layout(Model):
    """What an image says about its virtual functions."""

    functions: VirtualFunctionNames = ()
    driver: str | None = None

    @classmethod
    def of(cls, image: Image) -> "_Layout":
        return cls(functions=image.virtual_functions, driver=image.virtual_function_driver)


class PhysicalFunction:
    """A PCI card, seen as the owner of virtual functions.

    The card cannot say which function instance is behind which virtual function, so that is kept in a file in the
    device's folder, where a restarted worker finds it. Addresses and device nodes are never kept, because the kernel
    may choose others each time that it creates the virtual functions.
    """

    def __init__(self, address: str, folder: Path) -> None:
        self._address = address
        self._folder = pci_folder(address)
        self._layout_file = folder / "virtual-functions.json"

    @classmethod
    def of(cls, config: DeviceConfig, folder: Path) -> "PhysicalFunction | None":
        """Returns None if the device has no PCI address, or has several regions.

        A card's virtual functions can only be changed together, so one region's load would disturb the others.
        """
        try:
            return cls(normal_pci_address(config.address or ""), folder) if config.regions == 1 else None
        except BadInput:
            return None

    def enable_virtual_functions(self, image: Image) -> None:
        """Enables an image's virtual functions after its load.

        If the result is wrong, it disables them again and raises.
        """
        layout = _Layout.of(image)
        count = len(layout.functions)
        most = int(read_attribute(self._folder / "sriov_totalvfs") or 0)
        if count > most:
            offer = f"at most {most}" if most else "none; check that SR-IOV is on in the BIOS and in the card's shell"
            raise DeviceError(f"image {image.name} lists {count} virtual functions, but {self._address} offers {offer}")
        if layout.driver and not host_path(f"/sys/bus/pci/drivers/{layout.driver}").is_dir():
            raise DeviceError(f"the kernel has no PCI driver {layout.driver}; run `modprobe {layout.driver}`")
        # Written first, so that the next load disables them even if the worker dies now.
        write_atomically(self._layout_file, layout.model_dump_json(), mode=0o644)
        try:
            self._set_count(count)
            if layout.driver:
                for address in self._addresses():
                    _bind(address, layout.driver)
            self.virtual_functions()
        except (DeviceError, OSError):
            with suppress(DeviceError):
                self.disable_virtual_functions()
            raise

    def disable_virtual_functions(self, even_foreign: bool = False) -> None:
        """Disables them before a load or a reset.

        Those that someone else enabled stay, unless `even_foreign` is set.
        """
        if not (even_foreign or self._layout_file.exists()):
            return
        if addresses := self._addresses():
            # The kernel would block the write until the last user of a VFIO device has closed it.
            nodes = [f"{re.escape(str(node))}$" for address in addresses for node in _own_nodes(address)]
            if nodes and (users := users_of("|".join(nodes))):
                raise DeviceError(f"process {users[0]} still uses a virtual function of {self._address}; end it first")
            self._set_count(0)
        self._layout_file.unlink(missing_ok=True)

    def is_set_up_for(self, image: Image) -> bool:
        try:
            self.virtual_functions()
        except DeviceError:
            return False
        return self._read_layout() == _Layout.of(image)

    def virtual_functions(self) -> list[VirtualFunction]:
        """Raises DeviceError unless each instance has a virtual function that a job can use apart from the others."""
        layout = self._read_layout()
        if not layout.functions:
            return []
        addresses = self._addresses()
        if len(addresses) != len(layout.functions):
            raise self._wrong_count(len(layout.functions))
        found = []
        for number, (function, address) in enumerate(zip(layout.functions, addresses, strict=True)):
            if layout.driver and _kernel_driver(address) != layout.driver:
                raise DeviceError(f"virtual function {address} is not bound to {layout.driver}; see `dmesg`")
            shared: tuple[Path, ...] = ()
            if _uses_vfio(address):
                _check_alone_in_group(address, [self._address, *addresses])
                shared = tuple(node for node in map(host_path, _VFIO_SHARED_NODES) if node.exists())
            instance = layout.functions[:number].count(function)
            found.append(VirtualFunction(function, instance, address, _own_nodes(address), shared))
        return found

    def _addresses(self) -> list[str]:
        """Returns the virtual functions' PCI addresses, in the order of the links virtfn0, virtfn1 and so on."""
        addresses: list[str] = []
        while address := _link_name(self._folder / f"virtfn{len(addresses)}"):
            addresses.append(address)
        return addresses

    def _set_count(self, count: int) -> None:
        try:
            (self._folder / "sriov_numvfs").write_text(f"{count}\n")
        except OSError as error:
            advice = "the worker needs root for that" if isinstance(error, PermissionError) else "see `dmesg`"
            raise DeviceError(
                f"the kernel refused to set sriov_numvfs of {self._address} to {count} ({error.strerror}); {advice}"
            ) from None
        # The write also succeeds when the card's driver enables fewer than were asked for.
        if not wait_until(lambda: len(self._addresses()) == count, SETTLE_SECONDS):
            raise self._wrong_count(count)

    def _wrong_count(self, expected: int) -> DeviceError:
        found = len(self._addresses())
        return DeviceError(f"{self._address} should have {expected} virtual functions, but has {found}")

    def _read_layout(self) -> _Layout:
        return _Layout.model_validate_json(read_attribute(self._layout_file) or "{}")


def _bind(address: str, driver: str) -> None:
    if (current := _kernel_driver(address)) == driver:
        return
    (pci_folder(address) / "driver_override").write_text(f"{driver}\n")
    if current:
        (pci_folder(address) / "driver/unbind").write_text(f"{address}\n")
    host_path("/sys/bus/pci/drivers_probe").write_text(f"{address}\n")
    if not wait_until(lambda: _kernel_driver(address) == driver, SETTLE_SECONDS):
        raise DeviceError(f"{driver} did not take virtual function {address}; check that the IOMMU is on, and `dmesg`")


def _own_nodes(address: str) -> tuple[Path, ...]:
    nodes = device_nodes(pci_folder(address))
    if _uses_vfio(address):
        # The node of an IOMMU group is not listed under the device in sysfs.
        group = _link_name(pci_folder(address) / "iommu_group")
        candidates = (host_path(f"/dev/vfio/{prefix}{group}") for prefix in ("", "noiommu-"))
        nodes += [node for node in candidates if node.exists()]
    return tuple(nodes)


def _check_alone_in_group(address: str, card_addresses: list[str]) -> None:
    """VFIO gives a whole IOMMU group to one process, so two jobs can neither share a group nor be kept apart in it."""
    members = {member.name for member in (pci_folder(address) / "iommu_group/devices").glob("*")}
    if others := sorted(members.intersection(card_addresses) - {address}):
        raise DeviceError(
            f"virtual function {address} shares its IOMMU group with {others[0]}, so VFIO cannot give it to one job; "
            "turn on ACS in the BIOS, or move the card to a slot that has it"
        )


def _kernel_driver(address: str) -> str | None:
    return _link_name(pci_folder(address) / "driver")


def _uses_vfio(address: str) -> bool:
    return "vfio" in (_kernel_driver(address) or "")  # Vendors' variants have names like mlx5_vfio_pci.


def _link_name(link: Path) -> str | None:
    try:
        return link.readlink().name
    except OSError:
        return None
