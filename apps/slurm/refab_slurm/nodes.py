"""Defines `SlurmNode`, from which `sinfo` and `scontrol` take what they show of a node."""

import math

from refab_common.units import MIB
from refab_slurm.formats.values import natural_order, seconds_since_1970
from refab_slurm.gateway import Gateway, Json

CORDONED = "cordoned"
DRAINING = "draining"
"""This and `CORDONED` are the keys of Refab's taints that keep all new jobs off a node."""

SHORT_STATES = {"allocated": "alloc", "mixed": "mix", "drained": "drain", "draining": "drng"}


class SlurmNode:
    """One of the gateway's nodes in Slurm's terms."""

    def __init__(self, node: Json) -> None:
        self.json = node
        self.name: str = node["name"]
        self.cpus: int = math.ceil(node["cpus"]["total"])
        self.allocated_cpus: int = min(self.cpus, math.ceil(node["cpus"]["used"]))
        self.memory_mib: int = node["memory_bytes"]["total"] // MIB
        self.allocated_mib: int = node["memory_bytes"]["used"] // MIB
        self._taint: Json = next((one for one in node["taints"] if one["key"] in (CORDONED, DRAINING)), {})

    @property
    def is_down(self) -> bool:
        return self.json["state"] in ("unreachable", "stopped")

    @property
    def is_drained(self) -> bool:
        """Whether it takes no new jobs, though it may still have some."""
        return bool(self._taint) or self.json["state"] == "leaving"

    @property
    def base_state(self) -> str:
        if self.is_down:
            return "down"
        return "idle" if not self.allocated_cpus else "allocated" if self.allocated_cpus == self.cpus else "mixed"

    @property
    def state(self) -> str:
        if self.is_drained and not self.is_down:
            return "draining" if self.allocated_cpus else "drained"
        return self.base_state

    @property
    def state_mark(self) -> str:
        """Slurm puts a star after the state of a node that does not answer."""
        return "*" if self.json["state"] == "unreachable" else ""

    @property
    def reason(self) -> str:
        """Why it is down or drained."""
        if self._taint:
            return str(self._taint["value"] or self._taint["key"])
        reasons = {"unreachable": "Not responding", "stopped": "Worker stopped", "leaving": "Worker leaving"}
        return reasons.get(self.json["state"], "")

    @property
    def reason_time(self) -> float | None:
        return seconds_since_1970(self._taint.get("since"))

    @property
    def features(self) -> str:
        """Its labels that have no value, which `--constraint` can ask for."""
        return ",".join(sorted(label for label, value in self.json["labels"].items() if not value))

    def gres(self, amount: str = "total") -> str:
        """Its GPUs, as in `gpu:2`. `amount` is `total` or `used`."""
        return f"gpu:{math.ceil(self.json['gpus'][amount])}" if self.json["gpus"]["total"] else ""


def list_nodes(gateway: Gateway) -> list[SlurmNode]:
    return sorted(map(SlurmNode, gateway.get("/nodes")["nodes"]), key=lambda node: natural_order(node.name))
