"""Decides when a submission with the option `singleton` may join the queue."""

from bisect import insort

from refab_common.contracts.base import Reason
from refab_common.core import Core
from refab_scheduler.domain.jobs.store import JobStore
from refab_scheduler.domain.model.jobs import Submission

OwnerAndName = tuple[str, str]


class Singletons:
    """An index of the unfinished submissions by owner and name. It is kept only while one of them is a singleton.

    A singleton waits for every earlier submission of its owner and name, whether or not that is a singleton too. It
    also waits for a later one that is under way, as happens when the singleton has been rescued.
    """

    def __init__(self, core: Core, store: JobStore) -> None:
        self._core = core
        self._store = store
        self._singletons: set[int] = set()
        self._by_name: dict[OwnerAndName, list[int]] = {}
        """The ids of the submissions in ascending order."""
        self._names: dict[int, OwnerAndName] = {}

    def watch(self, submission: Submission) -> None:
        if submission.spec.singleton:
            for one in [submission] if self._singletons else self._store.submissions.values():
                self._update_index(one.id)

    def apply_changes(self) -> None:
        """Follows the submissions that this step has changed, which covers those that are new, renamed or ended."""
        if not self._singletons:
            return
        changed = [int(key) for kind, key in self._core.out.records if kind == "submissions"]
        names = [self._names.get(number) for number in changed]
        for number in changed:
            self._update_index(number)
        names += [self._names.get(number) for number in changed]
        for name in dict.fromkeys(names):
            if name in self._by_name:
                first = self._store.submissions[str(self._by_name[name][0])]
                if first.spec.singleton and first.deferred:
                    self._store.deferred_to_check[first.id] = first
        if not self._singletons:
            self._by_name.clear()
            self._names.clear()

    def _update_index(self, number: int) -> None:
        submission = self._store.submissions.get(str(number))
        if submission and submission.spec.singleton:
            self._singletons.add(number)
        else:
            self._singletons.discard(number)
        name = (submission.owner, submission.name) if submission else None
        if name == self._names.get(number):
            return
        if before := self._names.pop(number, None):
            self._by_name[before].remove(number)
            if not self._by_name[before]:
                del self._by_name[before]
        if name:
            self._names[number] = name
            insort(self._by_name.setdefault(name, []), number)

    def why_blocked(self, submission: Submission) -> Reason | None:
        if not submission.spec.singleton:
            return None
        for number in self._by_name.get((submission.owner, submission.name), ()):
            if number < submission.id or (number > submission.id and self._is_under_way(number)):
                return Reason(code="singleton", message=f"it waits for job {number}, which has the same name, to end")
        return None

    def _is_under_way(self, number: int) -> bool:
        """A queued singleton counts too, because nothing would stop it from starting beside the other."""
        other = self._store.submissions[str(number)]
        is_on_worker = any(job.is_active for job in self._store.records_of[number].values())
        return is_on_worker or bool(other.spec.singleton and other.waiting)
