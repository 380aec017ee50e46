"""What a planner's waits are judged by: a lower bound for a whole workload, and the optimum for a few of its jobs."""

from collections import Counter
from collections.abc import Mapping, Sequence
from functools import cache
from itertools import combinations, combinations_with_replacement, permutations
from typing import Any, NamedTuple

Jobs = list[dict[str, Any]]
Images = Sequence[Mapping[str, int]]
"""For each image, how many instances it has of each function."""


def lower_bound(jobs: Jobs, images: Images, regions: int) -> float:
    """Returns a mean wait that no planner can beat.

    A job has not ended until one run time after its submission, so until then it is either waiting or running. At each
    moment, those of these jobs that even the best choice of images has no instance for must be waiting. The bound is
    loose, because it lets loads take no time and lets running jobs move between regions.
    """
    families = _families(images)

    @cache
    def unserved_in_family(family: int, demand: tuple[int, ...]) -> list[int]:
        """How many of the family's jobs have no instance when it gets 0, 1, 2... regions."""
        names = families[family]
        offers = [[image.get(name, 0) for name in names] for image in images if image.keys() & names]
        unserved = [sum(demand)]
        while unserved[-1] and len(unserved) <= regions:
            supplies = (zip(*chosen, strict=True) for chosen in combinations_with_replacement(offers, len(unserved)))
            unserved.append(min(sum(max(0, n - sum(has)) for n, has in zip(demand, s, strict=True)) for s in supplies))
        return unserved

    def must_wait(present: Counter[str]) -> int:
        tables = [unserved_in_family(at, tuple(present[name] for name in names)) for at, names in enumerate(families)]
        if sum(len(table) - 1 for table in tables) <= regions:
            return sum(table[-1] for table in tables)
        fewest = [0] * (regions + 1)
        for table in tables:
            fewest = [
                min(left + fewest[total - given] for given, left in enumerate(table[: total + 1]))
                for total in range(regions + 1)
            ]
        return fewest[regions]

    arrivals = [(job["submit"], 1, job["function"]) for job in jobs]
    earliest_ends = [(job["submit"] + job["runtime"], -1, job["function"]) for job in jobs]
    present: Counter[str] = Counter()
    total_wait = previous = 0.0
    for moment, change, function in sorted(arrivals + earliest_ends):
        if moment > previous:
            total_wait += (moment - previous) * must_wait(present)
        present[function] += change
        previous = moment
    return total_wait / len(jobs)


def _families(images: Images) -> list[list[str]]:
    """Groups the functions so that no image has functions of two groups. Each group can then be solved alone."""
    families: list[set[str]] = []
    for image in images:
        joined = set(image).union(*(family for family in families if family & image.keys()))
        families = [*(family for family in families if not family & joined), joined]
    return [sorted(family) for family in families]


class Optimum(NamedTuple):
    """The least total wait lies between these two, which are equal if the solver finished in time."""

    at_least: float
    at_most: float
    is_proven: bool


class _Place(NamedTuple):
    region: int
    image: int
    instance: int


def optimum(jobs: Jobs, images: Images, regions: int, load_seconds: float, known: float, seconds: float) -> Optimum:
    """Finds the least total wait on regions that are blank at time 0, for a planner that knows the future.

    This is a mixed-integer program in continuous time. Each job gets a region, an image and an instance. Two jobs on
    one instance must run one after the other, and two jobs on one region with different images must also have a load
    between them. `known` is the total wait of any valid schedule, and `seconds` limits the solver.
    """
    import highspy  # Here, so that the other benchmarks run without it.

    model = highspy.Highs()  # type: ignore[no-untyped-call]
    model.silent()
    for option, value in {"time_limit": float(seconds), "threads": 1, "mip_rel_gap": 0.0}.items():
        model.setOptionValue(option, value)
    images = _useful(images, {job["function"] for job in jobs})
    least = [max(0.0, load_seconds - job["submit"]) for job in jobs]
    slack = known - sum(least) + 1e-3
    waits = [model.addVariable(lb=wait, ub=wait + slack) for wait in least]
    places = [{place: model.addBinary() for place in _places(jobs, at, images, regions)} for at in range(len(jobs))]
    for choices in places:
        model.addConstr(model.qsum(choices.values()) == 1)

    def precedes(first: int, second: int, gap: float) -> Any:
        """Returns a variable that, if it is 1, makes the second job start at least `gap` after the first has ended."""
        delay = jobs[first]["submit"] + jobs[first]["runtime"] + gap - jobs[second]["submit"]
        forced = delay + least[first] - least[second]
        chosen = model.addBinary()
        if forced > slack:
            model.addConstr(chosen <= 0)
        elif forced + slack > 0:
            model.addConstr(waits[second] - waits[first] - (forced + slack) * chosen >= delay - forced - slack)
            if forced > 0:  # The line above implies this, but the solver's bounds are much better with it.
                model.addConstr(waits[second] - forced * chosen >= least[second])
        return chosen

    for pair in combinations(range(len(jobs)), 2):
        one, other = (places[at] for at in pair)
        reloaded = model.qsum(precedes(first, second, load_seconds) for first, second in permutations(pair))
        for region, image in sorted({place[:2] for place in one}):
            here = [chosen for place, chosen in one.items() if place[:2] == (region, image)]
            if clash := [chosen for place, chosen in other.items() if place.region == region and place.image != image]:
                model.addConstr(model.qsum(here + clash) - reloaded <= 1)
        if jobs[pair[0]]["function"] == jobs[pair[1]]["function"]:
            in_turn = model.qsum(precedes(first, second, 0) for first, second in permutations(pair))
            for place in sorted(one.keys() & other.keys()):
                model.addConstr(one[place] + other[place] - in_turn <= 1)

    model.minimize(model.qsum(waits))
    status, info = model.getModelStatus(), model.getInfo()
    if status == highspy.HighsModelStatus.kOptimal:
        return Optimum(info.objective_function_value, info.objective_function_value, is_proven=True)
    if status != highspy.HighsModelStatus.kTimeLimit:
        raise ValueError(f"no schedule with a total wait of {known:g} s was found: {model.modelStatusToString(status)}")
    return Optimum(max(sum(least), info.mip_dual_bound), min(known, info.objective_function_value), is_proven=False)


def _useful(images: Images, functions: set[str]) -> Images:
    """Leaves out each image that offers these functions no more than some other image does."""
    offers = [Counter({name: count for name, count in image.items() if name in functions}) for image in images]
    return [one for at, one in enumerate(offers) if one not in offers[:at] and not any(one < other for other in offers)]


def _places(jobs: Jobs, at: int, images: Images, regions: int) -> list[_Place]:
    """Regions are alike, and so are instances, so they are numbered in the order in which the listed jobs use them."""
    function = jobs[at]["function"]
    earlier = sum(job["function"] == function for job in jobs[:at])
    return [
        _Place(region, image, instance)
        for region in range(min(regions, at + 1))
        for image, offers in enumerate(images)
        for instance in range(min(offers.get(function, 0), earlier + 1))
    ]
