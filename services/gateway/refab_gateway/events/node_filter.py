"""Which events concern a node, or one of its devices."""

from typing import Any

_LEAVES_ITS_PLACE = ("job-finished", "job-requeued", "job-held")


class Place:
    """Is shown every event in order, because many name only an allocation or a job."""

    def __init__(self, node: str, device: str | None = None) -> None:
        self._node, self._device = node, device
        self._allocations: set[str] = set()
        self._jobs: set[str] = set()
        self._described: dict[str, object] = {}

    def includes(self, event: dict[str, Any]) -> bool:
        kind, data = event["type"], event["data"]
        node = data.get("node")
        if isinstance(node, dict):
            return node["name"] == self._node and self._is_news(kind, node)
        if self._is_about_its_work(kind, data):
            return True
        if region := data.get("region"):
            return bool(region["node"] == self._node and self._device in (None, region["device"]))
        return not self._device and (node == self._node or event["source"].startswith(f"worker:{self._node}/"))

    def _is_news(self, kind: str, node: dict[str, Any]) -> bool:
        if not self._device:
            return True
        found = [(node["state"], device) for device in node["devices"] if device["name"] == self._device]
        before, self._described[kind] = self._described.get(kind, []), found
        return found != before

    def _is_about_its_work(self, kind: str, data: dict[str, Any]) -> bool:
        allocations = data.get("allocations") or filter(None, [data.get("allocation")])
        if any([self._holds(allocation) for allocation in allocations]):  # noqa: C419 (each must be noted)
            self._jobs.update(run["job"] for batch in data.get("batches", ()) for run in batch["runs"])
            if kind == "allocation-released":
                self._allocations.discard(data["allocation"])
            return True
        named = {run["job"] for run in data.get("runs", ())} | ({data.get("job")} if "shape" not in data else set())
        mine = named & self._jobs
        if kind in (*_LEAVES_ITS_PLACE, "jobs-returned"):
            self._jobs -= mine
        return bool(mine)

    def _holds(self, allocation: dict[str, Any] | str) -> bool:
        if isinstance(allocation, str):
            return allocation in self._allocations
        devices = [held["device"] for held in (*allocation["instances"], allocation["whole"]) if held]
        if is_here := allocation["node"] == self._node and self._device in (None, *devices):
            self._allocations.add(allocation["id"])
        return is_here
