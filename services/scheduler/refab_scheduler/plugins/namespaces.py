"""A namespace's policy and quota, each enforced at admission and again at scheduling."""

from refab.plugins import Cycle, Mask, Plugin, Rejection, Shape, Submission
from refab_common.contracts.matching import Toleration
from refab_common.tree import WHOLE, millis
from refab_common.units import format_size, plural
from refab_scheduler.plugins.matching import matching_all, nearest_match
from refab_scheduler.plugins.resources import ask_for, round_down

ASK_OPERATOR = "`refab namespaces list` shows its rules, which an operator can change"


class NamespacePolicy(Plugin):
    code, stage, lasting = "namespace-policy", 13, True

    def admit(self, submission: Submission) -> Rejection | None:
        shape = submission.shape
        if not (namespace := self.cluster.namespace(shape.namespace)):
            return None
        if namespace.max_priority is not None and shape.priority > namespace.max_priority:
            message = f"the namespace {namespace.name} allows priorities up to {namespace.max_priority}"
            return Rejection(f"{message}, not {shape.priority}", ASK_OPERATOR)
        for text in shape.tolerate:
            if not namespace.allows(key := Toleration.parse(text).key):
                return Rejection(f"jobs in the namespace {namespace.name} may not tolerate {key}", ASK_OPERATOR)
        return None

    def _required(self, cycle: Cycle) -> tuple[str, ...]:
        namespace = self.cluster.namespace(cycle.shape.namespace)
        return namespace.require if namespace else ()

    def filter(self, cycle: Cycle, among: Mask) -> Mask | None:
        return matching_all(self.cluster, self._required(cycle))

    def explain(self, cycle: Cycle, among: Mask) -> Rejection:
        required = self._required(cycle)
        node, missed = nearest_match(self.cluster, required, among)
        message = f"the namespace {cycle.shape.namespace} may only use nodes with {' and '.join(required)}"
        miss = f"{node} fails {' and '.join(missed)}" if missed else None
        return Rejection(f"{message}, and too few of those suit the job", ASK_OPERATOR, nearest_miss=miss)


def _amounts(shape: Shape) -> dict[str, int]:
    return {"jobs": WHOLE, "cpus": millis(shape.cpus), "memory_bytes": shape.memory_bytes, "gpus": millis(shape.gpus)}


def _words(name: str, amount: int) -> str:
    nouns = {"jobs": "job", "cpus": "CPU", "gpus": "GPU"}
    return plural(amount / WHOLE, nouns[name]) if name in nouns else f"{format_size(amount)} of memory"


class Quota(Plugin):
    code, stage, lasting = "quota", 30, True

    def _limits(self, shape: Shape) -> dict[str, int]:
        """Of the things that the shape uses."""
        if not (namespace := self.cluster.namespace(shape.namespace)):
            return {}
        limits = {name: getattr(namespace, f"max_{name}") for name, amount in _amounts(shape).items() if amount}
        return {n: limit if n == "memory_bytes" else millis(limit) for n, limit in limits.items() if limit is not None}

    def _left(self, shape: Shape) -> dict[str, int]:
        left = self._limits(shape)
        for other, count in self.cluster.allocated() if left else ():
            if other.namespace == shape.namespace:
                left = {name: amount - count * _amounts(other)[name] for name, amount in left.items()}
        return left

    def _short(self, shape: Shape, amounts: dict[str, int]) -> list[str]:
        return [name for name in amounts if _amounts(shape)[name] * (shape.gang or 1) > amounts[name]]

    def _next_in_line(self, shape: Shape, left: dict[str, int]) -> str | None:
        """Takes from `left` what the namespace's first due job needs, or small jobs would have each bit as it came."""
        for blocked in self.cluster.ahead_of(shape):
            other = blocked.shape
            if not blocked.due:
                break
            crowded = blocked.suitable is not None or (blocked.code == self.code and not other.functions)
            if crowded and other.namespace == shape.namespace and not self._short(other, self._limits(other)):
                for name in left:
                    left[name] -= _amounts(other)[name] * (other.gang or 1)
                return blocked.job
        return None

    def _has_no_image(self, shape: Shape) -> bool:
        """Then that is the better reason."""
        offered = {name for image in self.cluster.images() for name in image.functions}
        missing = shape.functions.keys() - offered
        return any(not any(host.offers(name) for host in self.cluster.hosts) for name in missing)

    def admit(self, submission: Submission) -> Rejection | None:
        shape, limits = submission.shape, self._limits(submission.shape)
        # A quota of 0 jobs pauses a namespace, so its jobs may wait.
        for name in (name for name in self._short(shape, limits) if name != "jobs" or limits[name]):
            asked, limit = _words(name, _amounts(shape)[name] * (shape.gang or 1)), _words(name, limits[name])
            return Rejection(
                f"the job needs {asked}, and the namespace {shape.namespace} has a quota of {limit}", ASK_OPERATOR
            )
        return None

    def filter(self, cycle: Cycle, among: Mask) -> None:
        if not (limits := self._limits(shape := cycle.shape)) or (shape.functions and self._has_no_image(shape)):
            return
        if self._short(shape, limits):
            cycle.at_most(0)
            return
        if not self._short(shape, left := self._left(shape)):
            self._next_in_line(shape, left)
        cycle.at_most(min(amount // _amounts(shape)[name] for name, amount in left.items()))
        if cycle.allowed < cycle.wanted:
            cycle.watch()

    def explain(self, cycle: Cycle, among: Mask) -> Rejection:
        shape, advice = cycle.shape, "it starts when other jobs of the namespace end"
        left, limits = self._left(shape), self._limits(shape)
        if not (short := self._short(shape, left)):
            ahead = self._next_in_line(shape, left)
            return Rejection(
                f"job {ahead} is next for the quota of the namespace {shape.namespace}", advice, ahead=ahead
            )
        name, free = short[0], max(0, left[short[0]]) // (shape.gang or 1)
        used, limit = _words(name, limits[name] - left[name]), _words(name, limits[name])
        less = round_down(free) if name == "memory_bytes" else (free // WHOLE or free / WHOLE)
        return Rejection(
            f"the namespace {shape.namespace} is using {used} of its quota of {limit}",
            ASK_OPERATOR if self._short(shape, limits) else advice,
            change=None if name == "jobs" else ask_for(**{name: less}),
        )
