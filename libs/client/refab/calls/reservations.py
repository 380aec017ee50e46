"""Adds the client's methods for advance reservations."""

from collections.abc import Iterable
from datetime import datetime, timedelta

from refab.connection import Connection, new_key, path_segment
from refab_common.contracts.reservations import AdvanceReservation, NewReservation, Reservations, ReservationSpec
from refab_common.names import checked_name
from refab_common.units import parse_size, parse_time
from refab_common.validation import checked


class ReservationCalls(Connection):
    """The part of `Client` that books nodes and devices ahead of time."""

    def reservations(self, *, ended: bool = False) -> list[AdvanceReservation]:
        """Lists the advance reservations by their starts. With `ended`, the latest of those that are over come too."""
        return list(self._call(Reservations, "/reservations?ended=true" if ended else "/reservations").reservations)

    def add_reservation(
        self,
        name: str,
        *,
        start: str | float | datetime | timedelta,
        duration: str | float,
        nodes: str | Iterable[str] = (),
        devices: str | Iterable[str] = (),
        device_type: str | None = None,
        count: int | None = None,
        image: str | None = None,
        users: str | Iterable[str] = (),
        namespace: str | None = None,
        cpus: float | None = None,
        memory: str | int | None = None,
        release_after: str | float | None = None,
    ) -> AdvanceReservation:
        """Books `nodes`, `devices` such as `n1/fpga0`, or `count` devices of a `device_type`.

        `start` is a time such as `14:00` or `+2h`. `cpus` and `memory` are set aside for each device. If the resources
        are taken, it raises Refused with the next free time.
        """
        spec = checked(
            ReservationSpec,
            name=name,
            start=parse_time(start),
            duration=duration,
            nodes=_as_tuple(nodes),
            devices=_as_tuple(devices),
            device_type=device_type,
            count=count,
            image=image,
            users=_as_tuple(users),
            namespace=namespace,
            cpus=cpus,
            memory_bytes=None if memory is None else parse_size(memory),
            release_after=release_after,
        )
        new = NewReservation(reservation=spec, key=new_key())
        return self._call(AdvanceReservation, "/reservations", new.model_dump(mode="json"))

    def remove_reservation(self, name: str) -> AdvanceReservation:
        """Ends the reservation now, and cancels its unfinished jobs."""
        return self._call(AdvanceReservation, f"/reservations/{path_segment(checked_name(name))}/remove", {})


def _as_tuple(names: str | Iterable[str]) -> tuple[str, ...]:
    return (names,) if isinstance(names, str) else tuple(names)
