"""The events about advance reservations. Those of the scheduler hold the whole reservation as it then is."""

from refab_common.contracts.base import Event, Reason
from refab_common.contracts.reservations.description import AdvanceReservation


class ReservationAdded(Event, wire_type="reservation-added"):
    """An advance reservation was accepted."""

    reservation: AdvanceReservation


class ReservationChanged(Event, wire_type="reservation-changed"):
    """An advance reservation has a new state, other devices, or another time for loading its image.

    The reason's code is `jobs-warned`, `preparing`, `started`, `devices-changed`, `load-estimated` or `load-failed`.
    """

    reservation: AdvanceReservation
    reason: Reason


class ReservationEnded(Event, wire_type="reservation-ended"):
    """An advance reservation is over. It held its resources from `started_at`, if that is set, to `ended_at`."""

    reservation: AdvanceReservation


class ReservationLoadEstimated(Event, wire_type="reservation-load-estimated"):
    """The accelerator wants this many seconds before an advance reservation's start to load its image."""

    name: str
    seconds: float


class ReservationLoadFailed(Event, wire_type="reservation-load-failed"):
    """An advance reservation's image has failed to load on one of its cards several times."""

    name: str
    device: str
    """The card, as `NODE/DEVICE`."""
