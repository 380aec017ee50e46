"""Finds NVIDIA GPUs and checks their health through `nvidia-smi`. Nothing here changes a GPU.

MIG (Multi-Instance GPU) divides one card into *slices*, each of which jobs use like a GPU of its own.
"""

import csv
import logging
import os
import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from xml.etree import ElementTree

from refab_common.contracts.cluster import NodeConfig
from refab_common.contracts.resources import Gpu
from refab_devices.driver import DeviceError
from refab_devices.host import host_path, read_attribute
from refab_devices.tools import MissingTool, run_tool

TOOL = "nvidia-smi"
TIMEOUT = 30.0
_NO_GPU = (6, 9, 12)  # Exit statuses: none found, no driver, no NVML.
_ECC_ERRORS = "ecc.errors.uncorrected.volatile.total"
_SHARED_NODES = ("nvidiactl", "nvidia-uvm", "nvidia-uvm-tools")

log = logging.getLogger(__name__)


@dataclass(frozen=True, slots=True)
class _Card:
    """One physical GPU as `nvidia-smi -L` lists it."""

    index: str
    whole: Gpu
    slices: dict[str, Gpu] = field(default_factory=dict)
    """Its MIG slices, by their index on the card."""


def resolve_gpus(node: NodeConfig) -> tuple[Gpu, ...]:
    """Returns a node's GPUs.

    A broken NVIDIA installation is logged and gives none, so that the node's other work goes on.
    """
    if node.gpus is not None:
        models = [group.model for group in node.gpus for _ in range(group.count)]
        return tuple(Gpu(name=f"gpu{index}", model=model, address=str(index)) for index, model in enumerate(models))
    try:
        return tuple(discover_gpus())
    except DeviceError as error:
        log.warning("the node offers no GPUs: %s", error)
        return ()


def discover_gpus() -> list[Gpu]:
    """Returns the GPUs within CUDA_VISIBLE_DEVICES.

    A GPU in MIG mode cannot be used whole, so only its slices count.
    """
    if not _visible_names():
        return []
    try:
        cards = _cards()
    except MissingTool:
        return []
    modes = _query("mig.mode.current") if cards else {}
    gpus: dict[str, Gpu] = {}
    for name in _visible_names():
        found = False
        for card in cards:
            sliced = card.slices or modes.get(card.whole.address, {}).get("mig.mode.current") == "Enabled"
            names_whole_card = name in ("*", card.index) or _is_uuid_prefix(name, card.whole)
            offered = card.slices.values() if sliced else [card.whole]
            chosen = [gpu for gpu in offered if names_whole_card or _is_uuid_prefix(name, gpu)]
            gpus |= {gpu.name: gpu for gpu in chosen}
            found = found or names_whole_card or bool(chosen)
        if not found:  # CUDA also stops at the first entry that names nothing.
            break
    return list(gpus.values())


def gpu_device_files(gpu: Gpu) -> list[Path]:
    """Returns all the nodes that CUDA opens for a GPU, including shared ones. It is slow, so keep the result."""
    if not _is_real(gpu):
        return []
    card = _cards_by_gpu().get(gpu.address)
    if card is None:
        raise DeviceError(f"{TOOL} no longer lists {gpu.name}")
    outcome = run_tool([TOOL, "-q", "-x", "-i", card.whole.address], TIMEOUT)
    try:
        facts = ElementTree.fromstring(outcome.stdout)
        if facts.findtext("gpu/minor_number") == "N/A":  # As under WSL, where it has no node of its own.
            return []
        minor = int(facts.findtext("gpu/minor_number", ""))  # It can differ from the GPU's index.
    except (ElementTree.ParseError, ValueError):
        raise outcome.error(f"did not describe {gpu.name}") from None
    nodes = [f"nvidia{minor}", *_SHARED_NODES]
    for index, mig_slice in card.slices.items():
        if mig_slice.address == gpu.address:
            found = f"gpu/mig_devices/mig_device[index='{index}']"
            instance = f"gpu{minor}/gi{facts.findtext(f'{found}/gpu_instance_id')}"
            nodes += map(_capability, (instance, f"{instance}/ci{facts.findtext(f'{found}/compute_instance_id')}"))
    return [host_path(f"/dev/{node}") for node in nodes]


def gpu_pci_addresses(gpus: Iterable[Gpu]) -> dict[str, str]:
    """Returns the PCI address of each real GPU as sysfs spells it, by name. A MIG slice has that of its card."""
    real = [gpu for gpu in gpus if _is_real(gpu)]
    cards, rows = (_cards_by_gpu(), _query("pci.bus_id")) if real else ({}, {})
    addresses = {}
    for gpu in real:
        row = rows.get(cards[gpu.address].whole.address, {}) if gpu.address in cards else {}
        if found := re.fullmatch(r"([0-9a-f]+)(:.+)", row.get("pci.bus_id", "").lower()):
            addresses[gpu.name] = f"{int(found[1], 16):04x}{found[2]}"  # The tool pads the domain to eight digits.
    return addresses


def gpu_problems(gpus: Iterable[Gpu]) -> dict[str, str]:
    """Returns the problem of each unhealthy GPU, by name.

    A lost GPU is absent from the tool's lists, so pass all of them.
    """
    real = [gpu for gpu in gpus if _is_real(gpu)]
    if not real:
        return {}
    try:
        cards = _cards_by_gpu()
        rows = _query(_ECC_ERRORS, "pstate")
    except DeviceError as error:
        return {gpu.name: str(error) for gpu in real}
    problems = {}
    for gpu in real:
        card = cards.get(gpu.address)
        row = rows.get(card.whole.address, {}) if card else {}
        if card is None:
            problems[gpu.name] = f"{TOOL} no longer lists it"
        elif alarms := [value for value in row.values() if re.search(r"(?i)lost|reset|unknown error", value)]:
            problems[gpu.name] = f"{TOOL} reports {alarms[0]}"
        elif re.fullmatch(r"[1-9]\d*", row.get(_ECC_ERRORS, "")):
            problems[gpu.name] = f"its memory has had {row[_ECC_ERRORS]} uncorrected errors; reset it"
    return problems


def parse_query(text: str) -> list[dict[str, str]]:
    """Parses the CSV of `--query-gpu` into rows that are keyed by the header's names."""
    rows = list(csv.reader((line for line in text.splitlines() if "," in line), skipinitialspace=True))
    return [dict(zip(rows[0], row, strict=False)) for row in rows[1:]]


def _query(*fields: str) -> dict[str, dict[str, str]]:
    """Returns the fields of each GPU by its UUID. The result is empty if the NVIDIA driver is too old for a field."""
    outcome = run_tool([TOOL, f"--query-gpu=uuid,{','.join(fields)}", "--format=csv"], TIMEOUT)
    return {row["uuid"]: row for row in parse_query(outcome.stdout) if "uuid" in row}


def _cards_by_gpu() -> dict[str, _Card]:
    """Returns the card of each whole GPU and of each MIG slice, by the address of that GPU or slice."""
    return {gpu.address: card for card in _cards() for gpu in (card.whole, *card.slices.values())}


def _cards() -> list[_Card]:
    outcome = run_tool([TOOL, "-L"], TIMEOUT)
    cards: list[_Card] = []
    for line in outcome.stdout.splitlines():
        if whole := re.match(r"GPU (\d+): (.+) \(UUID: (GPU-\S+)\)", line):
            cards.append(_Card(whole[1], Gpu(name=f"gpu{whole[1]}", model=whole[2], address=whole[3])))
        elif cards and (mig_slice := re.match(r"\s+MIG +(\S+) +Device +(\d+): \(UUID: (MIG-\S+)\)", line)):
            parent = cards[-1].whole
            name = f"{parent.name}-mig{mig_slice[2]}"
            model = f"{parent.model} MIG {mig_slice[1]}"
            cards[-1].slices[mig_slice[2]] = Gpu(name=name, model=model, address=mig_slice[3])
    # One lost GPU fails the call, but the others are still listed.
    if not cards and outcome.status not in _NO_GPU and "No devices" not in outcome.output:
        raise outcome.error("did not list the GPUs")
    return cards


def _capability(instance: str) -> str:
    """Returns the node under /dev that gives access to a MIG instance."""
    minors = read_attribute(host_path("/proc/driver/nvidia-caps/mig-minors")) or ""
    if minor := re.search(rf"(?m)^{re.escape(instance)}/access (\d+)", minors):
        return f"nvidia-caps/nvidia-cap{minor[1]}"
    raise DeviceError(f"the NVIDIA driver has no device node for the MIG instance {instance}")


def _visible_names() -> list[str]:
    return [name.strip() for name in os.environ.get("CUDA_VISIBLE_DEVICES", "*").split(",") if name.strip()]


def _is_uuid_prefix(name: str, gpu: Gpu) -> bool:
    return len(name) > len("GPU-") and gpu.address.lower().startswith(name.lower())


def _is_real(gpu: Gpu) -> bool:
    """False for a GPU that the cluster file only declares, whose address is an index and not a UUID."""
    return gpu.address.startswith(("GPU-", "MIG-"))
