"""What an allocation's jobs are told of their devices, and which device nodes are theirs."""

import json
import os
from pathlib import Path

from refab_common.contracts.resources import Allocation
from refab_common.tree import RegionKey
from refab_devices.driver import merge_variables
from refab_devices.drivers.emulated import EmulatedDriver
from refab_worker.hardware import Hardware
from refab_worker.launcher.attempt import Variables

NEVER_INHERITED = ("XILINX_VISIBLE_DEVICES", "REFAB_PCI_ADDRESSES", "REFAB_AWS_SLOTS", "REFAB_USB_DEVICES")
"""The submitter's values name the cards of another machine, or of another job."""


def job_variables(hardware: Hardware, allocation: Allocation) -> Variables:
    """It blocks if the allocation has regions."""
    indexes: dict[str, list[int]] = {}
    for device, index in sorted(allocation.regions):
        indexes.setdefault(device, []).append(index)
    of_vendors = merge_variables(hardware.drivers[device].job_variables(held) for device, held in indexes.items())
    gpus = [(hardware.gpus[held.gpu], held.share) for held in allocation.gpus]
    devices = [
        _entry(device, index, function, instance, hardware.drivers[device].address(index, function, instance or 0))
        for device, index, function, instance in _places(allocation)
    ]
    devices += [_entry(gpu.name, None, None, None, gpu.address) | {"model": gpu.model, "share": n} for gpu, n in gpus]
    # A node that offers no GPUs may still have some that were kept from it.
    hides_gpus = hardware.gpus or hardware.config.gpus is not None or "CUDA_VISIBLE_DEVICES" in os.environ
    return {
        **dict.fromkeys(NEVER_INHERITED),
        **of_vendors,
        "CUDA_VISIBLE_DEVICES": ",".join(gpu.address for gpu, _ in gpus) if hides_gpus else None,
        "REFAB_GPU_SHARE": f"{gpus[0][1]:g}" if gpus else None,
        "REFAB_NODE": allocation.node,
        "REFAB_DEVICES": json.dumps(devices),
    }


def granted_files(hardware: Hardware, allocation: Allocation) -> list[Path]:
    holders: list[RegionKey | str] = [*allocation.regions, *(held.gpu for held in allocation.gpus)]
    return [file for holder in holders for file in hardware.files.get(holder, ())]


def lent_sockets(hardware: Hardware, allocation: Allocation) -> list[str]:
    """Those of emulated devices. A real card's nodes keep the owner and group that the system gave them."""
    sockets = []
    for device, index, function, instance in _places(allocation):
        if isinstance(driver := hardware.drivers[device], EmulatedDriver):
            sockets += driver.sockets(index) if allocation.whole else [driver.address(index, function, instance or 0)]
    return sorted(set(sockets))


def _places(allocation: Allocation) -> list[tuple[str, int, str | None, int | None]]:
    if not (whole := allocation.whole):
        return [(held.device, held.region, held.function, held.instance) for held in allocation.instances]
    wanted = [(function, instance) for function, count in whole.functions.items() for instance in range(count)]
    return [(whole.device, whole.region, *one) for one in wanted] or [(whole.device, whole.region, None, None)]


def _entry(*values: object) -> dict[str, object]:
    return dict(zip(("device", "region", "function", "instance", "address"), values, strict=True))
