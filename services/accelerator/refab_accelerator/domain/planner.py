"""Chooses regions and images for the demand that loaded images cannot meet."""

from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace

from refab_accelerator.domain.records import Demand, Load, Setback
from refab_common.contracts.base import Reason
from refab_common.contracts.jobs import Shape
from refab_common.contracts.resources import Image, RegionId
from refab_common.tree import Ledger, capacity, regions_of


@dataclass(slots=True)
class Site:
    """A region as it will be once the loads under way are done."""

    id: RegionId
    type: str
    image: Image | None
    free: Counter[str]
    used: int
    changeable: bool
    loading: bool
    failures: int
    promised: bool = False


@dataclass
class Plan:
    loads: list[Load] = field(default_factory=list)
    reasons: dict[str, Reason] = field(default_factory=dict)
    review_at: float | None = None


class Planner:
    def __init__(
        self,
        now: float,
        ledgers: Iterable[Ledger],
        images: Iterable[Image],
        loads: Mapping[str, Load],
        setbacks: Mapping[str, Setback],
        patience: float,
    ) -> None:
        self._now, self._loads, self._setbacks, self._patience = now, loads, setbacks, patience
        self._images = list(images)
        self._ledgers = {ledger.node.name: ledger for ledger in ledgers if ledger.node.state == "ready"}
        self._sites = {name: self._sites_of(ledger) for name, ledger in self._ledgers.items()}
        self._plan = Plan()

    def _sites_of(self, ledger: Ledger) -> list[Site]:
        sites = []
        for device, region in regions_of(ledger.node):
            where = RegionId(node=ledger.node.name, device=device.name, index=region.index)
            load, setback = self._loads.get(str(where)), self._setbacks.get(str(where))
            image = load.image if load else region.image
            taken = () if load else ledger.taken.get((device.name, region.index), ())
            free = Counter(image.functions if image else {}) - Counter(function for function, _ in taken)
            resting = setback is not None and setback.retry_at > self._now
            changeable = not (device.fixed or load or resting or region.state != "ready")
            failures = setback.failures if setback else 0
            sites.append(Site(where, device.type, image, free, len(taken), changeable, load is not None, failures))
        return sites

    def plan(self, demands: Iterable[Demand]) -> Plan:
        ordered = sorted(demands, key=lambda demand: (-demand.needs.priority, demand.since, demand.shape))
        rooms = {demand.shape: self._room(demand) for demand in ordered}
        # What is loaded is promised first, so that no load replaces an image that waiting jobs are about to use.
        left = {demand.shape: self._promise(demand, demand.waiting, rooms[demand.shape]) for demand in ordered}
        for demand in ordered:
            room = rooms[demand.shape]
            while left[demand.shape] and self._load_for(demand, room, drain=False):
                left[demand.shape] = self._promise(demand, left[demand.shape], room)
            if left[demand.shape] == demand.waiting and not self._is_offered(demand.needs, room):
                if self._now >= demand.since + self._patience:
                    self._load_for(demand, room, drain=True)
                else:
                    self._review_by(demand.since + self._patience)
            if reason := self._reason(demand, room):
                self._plan.reasons[demand.shape] = reason
        for setback in self._setbacks.values():
            if ordered and setback.retry_at > self._now:
                self._review_by(setback.retry_at)
        return self._plan

    def _review_by(self, moment: float) -> None:
        self._plan.review_at = min(moment, self._plan.review_at or moment)

    def _room(self, demand: Demand) -> dict[str, int]:
        """How many more of the jobs each suitable node has the CPUs and memory for."""
        room = {}
        for name, ledger in self._ledgers.items():
            if most := capacity(ledger.node, demand.needs):
                room[name] = most - sum(held.shape == demand.shape for held in ledger.allocations.values())
        return room

    def _promise(self, demand: Demand, jobs: int, room: dict[str, int]) -> int:
        """Set free instances aside for the jobs. Returns how many jobs got none."""
        functions = demand.needs.functions
        for node in room:
            sites = sorted(self._sites[node], key=lambda site: -site.used)
            offered = min(sum(site.free[name] for site in sites) // count for name, count in functions.items())
            served = max(0, min(jobs, room[node], offered))
            room[node] -= served
            jobs -= served
            for name, count in functions.items():
                wanted = served * count
                for site in sites:
                    if given := min(wanted, site.free[name]):
                        site.free[name] -= given
                        site.promised = True
                        wanted -= given
        return jobs

    def _is_offered(self, needs: Shape, nodes: Iterable[str]) -> bool:
        def offered(node: str, function: str) -> int:
            return sum(site.image.functions.get(function, 0) for site in self._sites[node] if site.image)

        return any(all(offered(node, name) >= count for name, count in needs.functions.items()) for node in nodes)

    def _load_for(self, demand: Demand, room: dict[str, int], drain: bool) -> bool:
        options = [self._option(demand.needs, node, drain) for node in room if room[node] > 0]
        if not (options := [option for option in options if option]):
            return False
        for site, image in min(options, key=lambda option: (len(option), _cost(option[0][0]))):
            site.image, site.free, site.used = image, Counter(image.functions), 0
            site.changeable, site.loading = False, True
            worker = self._ledgers[site.id.node].node.worker
            self._plan.loads.append(Load(site.id, worker, image, demand.shape, demand.job))
        return True

    def _option(self, needs: Shape, node: str, drain: bool) -> list[tuple[Site, Image]]:
        """The loads that would give one more job all of its functions on this node. Empty if there are none."""
        sites = [replace(site) for site in self._sites[node]]
        chosen: list[tuple[Site, Image]] = []
        while missing := Counter(needs.functions) - (free := sum((site.free for site in sites), Counter[str]())):
            candidates = [
                (-gain, _cost(site), -sum(image.functions.get(name, 0) for name in missing), image.name, at, image)
                for at, site in enumerate(sites)
                if site.changeable and not site.promised and (drain or not site.used)
                for image in self._images
                if image.type == site.type
                and (gain := missing.total() - _short(needs, free - site.free + Counter(image.functions))) > 0
            ]
            if not candidates:
                return []
            *_, at, image = min(candidates, key=lambda candidate: candidate[:5])
            sites[at].free, sites[at].changeable = Counter(image.functions), False
            chosen.append((self._sites[node][at], image))
        return chosen

    def _reason(self, demand: Demand, nodes: Iterable[str]) -> Reason | None:
        functions = demand.needs.functions
        sites = [site for node in nodes for site in self._sites[node]]
        for site in sites:
            if site.loading and site.image and functions.keys() & site.image.functions.keys():
                return Reason(code="reprogramming", message=f"{site.image.name} is being loaded on {site.id}")
        if self._is_offered(demand.needs, nodes):
            return None
        for name in functions:
            types = {image.type for image in self._images if name in image.functions}
            if not types and not any(site.image and name in site.image.functions for site in sites):
                return Reason(code="no-image", message=f"no image offers the function {name}")
        if not any(self._could_ever_serve(demand.needs, node) for node in nodes):
            types = {image.type for image in self._images if functions.keys() & image.functions.keys()}
            wanted = " and ".join(f"{count} x {name}" for name, count in functions.items())
            message = f"no ready node that fits the job can be programmed to offer {wanted}"
            return Reason(code="no-device", message=f"{message}; its images fit: {', '.join(sorted(types)) or 'none'}")
        for site in sites:
            if setback := self._setbacks.get(str(site.id)):
                return Reason(code="load-failed", message=f"a load on {site.id} failed: {setback.error}")
        return Reason(code="regions-busy", message="every region that could be reprogrammed for it is in use")

    def _could_ever_serve(self, needs: Shape, node: str) -> bool:
        fixed = {device.name for device in self._ledgers[node].node.devices if device.fixed}
        sites = self._sites[node]
        self._sites[node] = [
            replace(site, free=Counter(site.image.functions if site.image else {}), changeable=False)
            if site.id.device in fixed
            else replace(site, free=Counter(), changeable=True, promised=False)
            for site in sites
        ]
        option = self._option(needs, node, drain=True)
        self._sites[node] = sites
        return bool(option)


def _cost(site: Site) -> tuple[int, int, bool]:
    """Regions that work come first, then idle ones, then blank ones."""
    return site.failures, site.used, site.image is not None


def _short(needs: Shape, free: Counter[str]) -> int:
    return (Counter(needs.functions) - free).total()
