"""Describes advance reservations, and defines their events and requests."""

# ruff: noqa: F403
from refab_common.contracts.reservations.description import *
from refab_common.contracts.reservations.events import *
from refab_common.contracts.reservations.requests import *
