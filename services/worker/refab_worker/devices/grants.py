"""Works out what an allocation's jobs are told about their devices, and which device files they may open.

An allocation has either single *instances* of FPGA functions, or one region to itself, which is its `whole`. A *virtual
function* is an SR-IOV PCI device through which one instance is reached.
"""

import json
import os
from itertools import groupby
from pathlib import Path

from refab_common.contracts.resources import Allocation
from refab_common.tree import RegionKey
from refab_devices.driver import VirtualFunction, merge_variables
from refab_devices.drivers.emulated import EmulatedDriver
from refab_worker.devices.hardware import Hardware
from refab_worker.launcher.program import Variables

NEVER_INHERITED = (
    "XILINX_VISIBLE_DEVICES",
    "REFAB_PCI_ADDRESSES",
    "REFAB_AWS_SLOTS",
    "REFAB_USB_DEVICES",
    "REFAB_DFX_SLOTS",
    "REFAB_DFX_FOLDERS",
)
"""Jobs never inherit these from their submitter, whose values name the cards of another machine or another job."""

DevicePart = tuple[str, int, str | None, int | None]
"""A device, a region, a function and an instance. The last two are None for a whole region."""


def job_variables(hardware: Hardware, allocation: Allocation) -> Variables:
    """The environment variables that tell jobs their devices. This call blocks if the allocation has regions."""
    parts = _parts(allocation)
    # This raises if a virtual function has gone, so that its job is never given the whole card instead.
    for key in {(device, index) for device, index, function, _ in parts if function}:
        hardware.find_virtual_functions(key)
    gpus = [(hardware.gpus[granted.gpu], granted.share) for granted in allocation.gpus]
    devices = [_entry(*part, _address(hardware, part)) for part in parts]
    for gpu, share in gpus:
        devices.append(_entry(gpu.name, None, None, None, gpu.address) | {"model": gpu.model, "share": share})
    # A node that offers no GPUs may still have some that were kept from it.
    hides_gpus = hardware.gpus or hardware.config.gpus is not None or "CUDA_VISIBLE_DEVICES" in os.environ
    return {
        **dict.fromkeys(NEVER_INHERITED),
        **_vendor_variables(hardware, allocation),
        "CUDA_VISIBLE_DEVICES": ",".join(gpu.address for gpu, _ in gpus) if hides_gpus else None,
        "REFAB_GPU_SHARE": f"{gpus[0][1]:g}" if gpus else None,
        "REFAB_NODE": allocation.node,
        "REFAB_DEVICES": json.dumps(devices),
    }


def granted_files(hardware: Hardware, allocation: Allocation) -> list[Path]:
    """The device files that jobs may open. An instance with its own virtual function gets only that one's files."""
    files = [file for part in allocation.gpus for file in hardware.files.get(part.gpu, ())]
    for key in sorted(allocation.regions):
        virtual_functions = hardware.virtual_functions.get(key, [])
        if allocation.whole or not virtual_functions:
            files += hardware.files.get(key, ())
        for granted in virtual_functions if allocation.whole else _own_virtual_functions(hardware, allocation, key):
            files += [*granted.device_files, *granted.shared_files]
    return list(dict.fromkeys(files))


def granted_sockets(hardware: Hardware, allocation: Allocation) -> list[str]:
    """Emulated devices' sockets, which the launcher gives to the job's user. A card's files keep their owner."""
    sockets = []
    for device, index, function, instance in _parts(allocation):
        if isinstance(driver := hardware.drivers[device], EmulatedDriver):
            sockets += driver.sockets(index) if allocation.whole else [driver.address(index, function, instance or 0)]
    return sorted(set(sockets))


def _vendor_variables(hardware: Hardware, allocation: Allocation) -> dict[str, str]:
    variables = []
    for device, keys in groupby(sorted(allocation.regions), key=lambda key: key[0]):
        driver = hardware.drivers[device]
        indexes = [index for _, index in keys]
        # A device with virtual functions has only one region.
        if own := _own_virtual_functions(hardware, allocation, (device, indexes[0])):
            variables += [driver.virtual_function_variables(indexes[0], one.address) for one in own]
        else:
            variables.append(driver.job_variables(indexes))
    return merge_variables(variables)


def _own_virtual_functions(hardware: Hardware, allocation: Allocation, key: RegionKey) -> list[VirtualFunction]:
    """The virtual functions of the allocation's instances in one region."""
    allocated = {(one.function, one.instance) for one in allocation.instances if (one.device, one.region) == key}
    return [one for one in hardware.virtual_functions.get(key, ()) if (one.function, one.instance) in allocated]


def _address(hardware: Hardware, part: DevicePart) -> str:
    device, index, function, instance = part
    for one in hardware.virtual_functions.get((device, index), ()):
        if (one.function, one.instance) == (function, instance):
            return one.address
    return hardware.drivers[device].address(index, function, instance or 0)


def _parts(allocation: Allocation) -> list[DevicePart]:
    if not (whole := allocation.whole):
        return [(one.device, one.region, one.function, one.instance) for one in allocation.instances]
    wanted = [(function, instance) for function, count in whole.functions.items() for instance in range(count)]
    return [(whole.device, whole.region, *one) for one in wanted] or [(whole.device, whole.region, None, None)]


def _entry(*values: object) -> dict[str, object]:
    """One element of the list in REFAB_DEVICES."""
    return dict(zip(("device", "region", "function", "instance", "address"), values, strict=True))
