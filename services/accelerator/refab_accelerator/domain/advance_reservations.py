"""Follows the scheduler's advance reservations, and loads each one's image before it starts."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from math import ceil, inf

from refab_accelerator.domain.catalogue import Catalogue
from refab_accelerator.domain.fleet import Fleet, FleetRegion
from refab_accelerator.domain.loader import Loader
from refab_accelerator.domain.quarantine import Quarantine
from refab_accelerator.domain.records import Demand, Load
from refab_common.contracts import reservations as contracts
from refab_common.contracts.reservations import AdvanceReservation
from refab_common.contracts.resources import Image
from refab_common.core import Core, Records, handles
from refab_common.placement.reservation_index import ReservationIndex

UNMEASURED_LOAD_SECONDS = 10.0
"""How long a load is assumed to take on a type of device that has never been loaded."""

ROUNDS_BEFORE_REPLACEMENT = 2
"""After this many rounds of failed loads on a card, the scheduler is asked to book another."""

LOAD_GROUP_PREFIX = "reservation "


@dataclass(slots=True)
class ReservationCopy:
    reservation: AdvanceReservation
    handed_over: list[str] = field(default_factory=list)
    """The regions that the active reservation's jobs have been given. Those jobs may have other images loaded there."""
    unloadable: list[str] = field(default_factory=list)
    """The cards for which `reservation-load-failed` has been published."""
    estimate: float = 0
    """The time for loading its image that the scheduler was last asked for."""


class AdvanceReservations:
    """The accelerator's copy of the advance reservations that are not over, and the maker of their loads."""

    def __init__(self, core: Core, fleet: Fleet, catalogue: Catalogue, quarantine: Quarantine, loader: Loader) -> None:
        self._core = core
        self._fleet = fleet
        self._catalogue = catalogue
        self._quarantine = quarantine
        self._loader = loader
        self._copies = Records(core, "advance-reservations", ReservationCopy)

    def reindex(self) -> None:
        self.index = ReservationIndex(copy.reservation for copy in self._copies.values())

    @handles
    def reservation_added(self, event: contracts.ReservationAdded) -> None:
        self._copies.put(event.reservation.name, ReservationCopy(event.reservation))
        self.reindex()

    @handles
    def reservation_changed(self, event: contracts.ReservationChanged) -> None:
        reservation = event.reservation
        copy = self._copies.get(reservation.name) or ReservationCopy(reservation)
        self._copies.put(reservation.name, copy).reservation = reservation
        self.reindex()

    @handles
    def reservation_ended(self, event: contracts.ReservationEnded) -> None:
        self._copies.drop(event.reservation.name)
        self.reindex()

    def images(self) -> list[str]:
        """The names of the images that reservations need. One that has only sources is built at once."""
        return [one.spec.image for one in self.index.by_name.values() if one.spec.image]

    def next_change_for(self, demands: Iterable[Demand]) -> float:
        """The next time at which some waiting jobs can no longer use a booked card."""
        if not self.index.by_name:
            return inf
        return min((self.index.next_change_for(one.needs, self._core.now) or inf for one in demands), default=inf)

    def load_images(self) -> float:
        """Begins the loads that are due, and cancels those that are no longer wanted. Returns when to look again."""
        review_at = inf
        wanted: set[str] = set()
        for reservation in self.index.by_name.values():
            if not (image := self._catalogue.shared.get(reservation.spec.image or "")):
                continue
            regions = [region for region in self._fleet.accepting(image) if _holds(reservation, region)]
            if reservation.state == "scheduled":
                self._estimate(reservation, regions)
                continue
            for region in regions:
                wanted.add(_group(reservation, region))
                review_at = min(review_at, self._prepare(reservation, region, image))
        for load in list(self._loader.loads.values()):
            if load.group.startswith(LOAD_GROUP_PREFIX) and load.group not in wanted:
                self._loader.cancel(load)
        return review_at

    def _estimate(self, reservation: AdvanceReservation, regions: list[FleetRegion]) -> None:
        """Asks for twice the time of the slowest card's loads, so that a load which fails can be tried again."""
        by_card: dict[tuple[str, str], float] = {}
        for region in regions:
            seconds = self._fleet.load_seconds(region)
            card = (region.id.node, region.id.device)
            by_card[card] = by_card.get(card, 0) + (UNMEASURED_LOAD_SECONDS if seconds is None else seconds)
        estimate = float(ceil(2 * max(by_card.values()) + 1)) if by_card else 0.0
        copy = self._copies[reservation.name]
        if estimate != copy.estimate:
            self._copies.put(reservation.name, copy).estimate = estimate
            self._core.emit(contracts.ReservationLoadEstimated(name=reservation.name, seconds=estimate))

    def _prepare(self, reservation: AdvanceReservation, region: FleetRegion, image: Image) -> float:
        """Loads the image on the region if that is still to be done. Returns when a load that failed may be retried."""
        copy, reported, quarantine = self._copies[reservation.name], region.reported, self._quarantine
        if region.name in copy.handed_over or region.name in self._loader.loads:
            return inf
        earlier = (one for one in self.index.by_node[region.id.node] if one.start < reservation.start)
        if any(_holds(one, region) for one in earlier):
            return inf
        if reported.image == image and not (reported.used_by or reported.is_outdated):
            if reservation.state == "active":
                self._copies.put(reservation.name, copy).handed_over.append(region.name)
            return inf
        is_usable = region.node_info.node.state == "ready" and reported.in_service
        is_barred = quarantine.why_out_of_service(region.name) or quarantine.is_pinned(region.name)
        if not is_usable or is_barred or quarantine.why_image_is_quarantined(image.key):
            return inf
        if failure := quarantine.failure(region, image):
            card = f"{region.id.node}/{region.id.device}"
            if failure.rounds >= ROUNDS_BEFORE_REPLACEMENT and card not in copy.unloadable:
                self._copies.put(reservation.name, copy).unloadable.append(card)
                self._core.emit(contracts.ReservationLoadFailed(name=reservation.name, device=card))
            if failure.retry_at > self._core.now:
                return failure.retry_at
        # An ordered load is one that the planner does not cancel for lack of waiting jobs.
        worker = region.node_info.node.worker
        self._loader.begin(Load(region.id, worker, image, group=_group(reservation, region), ordered=True))
        return inf


def _holds(reservation: AdvanceReservation, region: FleetRegion) -> bool:
    return reservation.holds(region.id.node, region.id.device)


def _group(reservation: AdvanceReservation, region: FleetRegion) -> str:
    """Each load is a group of its own, so that a slow or failing card does not hold up the others."""
    return f"{LOAD_GROUP_PREFIX}{reservation.name} {region.name}"
