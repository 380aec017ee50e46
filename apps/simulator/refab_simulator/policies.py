"""The named ways of deciding that a simulation can compare."""

from collections.abc import Callable

from refab_common.errors import BadInput
from refab_scheduler.domain.placement import Placement

POLICIES: dict[str, Callable[[], Placement]] = {"default": Placement}


def find_policy(name: str) -> Placement:
    if name not in POLICIES:
        raise BadInput(f"there is no policy {name!r}; choose from: {', '.join(POLICIES)}")
    return POLICIES[name]()
