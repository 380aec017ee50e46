"""Which region a job's functions should come from. A region can be reprogrammed only once its last job has ended."""

from collections.abc import Iterable

from refab_common.tree import RegionKey

Cost = tuple[float, float, int]


def region_costs(
    regions: Iterable[RegionKey], busy: dict[RegionKey, list[float]], duration: float
) -> dict[RegionKey, Cost]:
    """`busy` has the seconds that each job in a region is expected to run yet. The lowest cost is the best."""
    costs = {}
    for key in regions:
        left = busy.get(key, [])
        horizon = max(left, default=0.0)
        costs[key] = (max(0.0, duration - horizon), horizon, -len(left))
    return costs
