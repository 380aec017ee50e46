"""Applies a namespace's limits on time, overuse policies and queued jobs to the requests that users make.

These are not plugins, because a plugin cannot give a job a default, and no policy may switch them off.
"""

from collections.abc import Container, Iterable
from dataclasses import dataclass
from math import inf

from refab_common.contracts.jobs import JobSpec
from refab_common.contracts.policy import Namespace
from refab_common.contracts.usage import CPU_POLICIES_BY_STRENGTH, MEMORY_POLICIES_BY_STRENGTH
from refab_common.errors import Refused
from refab_common.units import format_duration, plural
from refab_scheduler.domain.cluster.namespaces import Namespaces

LIMITED_FIELDS = ("time_limit", "on_memory_overuse", "on_cpu_overuse")
"""The fields of a job's spec that a namespace can limit."""
LONGEST_CPU_BURST = JobSpec.model_fields["cpu_burst"].default
"""No policy for CPUs applies during the burst, so a long one would get round the namespace's weakest policy."""
_RESOURCE_OF = {"on_memory_overuse": "memory", "on_cpu_overuse": "CPU"}


@dataclass(eq=False, repr=False)
class NamespaceLimits:
    """The part that checks submissions, updates, rescues and requeues. It changes no job that has been accepted."""

    _namespaces: Namespaces

    def exist_in(self, name: str) -> bool:
        """False only for the default namespace, until an operator sets something for it."""
        return name in self._namespaces.by_name

    def admit(self, name: str, spec: JobSpec, jobs: int) -> tuple[JobSpec, list[str]]:
        """Checks a new submission. Returns its spec with the namespace's defaults, and warnings about those."""
        if (namespace := self._namespaces.by_name.get(name)) is None:
            return spec, []
        spec, warnings = _with_defaults(namespace, spec)
        self.check_options(name, [spec], "submit it with")
        if namespace.weakest_cpu_overuse not in (None, "warn") and spec.cpu_burst > LONGEST_CPU_BURST:
            raise Refused(
                f"the namespace {name} requires a policy for CPU overuse, so it allows a --cpu-burst of up to "
                f"{format_duration(LONGEST_CPU_BURST)}, and the job has {format_duration(spec.cpu_burst)}; shorten it"
            )
        self.check_room(name, jobs)
        return spec, warnings

    def check_options(
        self, name: str, specs: Iterable[JobSpec], remedy: str, fields: Container[str] = LIMITED_FIELDS
    ) -> None:
        """`remedy` begins the advice, and the option that would be allowed follows it."""
        if (namespace := self._namespaces.by_name.get(name)) is None:
            return
        for spec in specs:
            longest = namespace.max_time_limit
            if "time_limit" in fields and longest and (spec.time_limit or inf) > longest:
                asked = format_duration(spec.time_limit) if spec.time_limit else "none"
                raise Refused(
                    f"the namespace {name} allows time limits of up to {format_duration(longest)}, and the job has "
                    f"{asked}; {remedy} --time {format_duration(longest)} or less, or ask an operator to raise "
                    "--max-time"
                )
            for field, allowed in _allowed_policies(namespace).items():
                if field in fields and getattr(spec, field) not in allowed:
                    flag = f"--{field.replace('_', '-')}"
                    advice = f"{remedy} {flag} {allowed[0]}"
                    if spec.terminal and field == "on_cpu_overuse":
                        advice = "a job on a terminal cannot be paused, so run it without --pty or in another namespace"
                    raise Refused(
                        f"the weakest policy for {_RESOURCE_OF[field]} overuse that the namespace {name} allows is "
                        f"{allowed[0]}, and the job has {getattr(spec, field)}; {advice}"
                    )

    def must_wait_for_room(self, name: str, jobs: int) -> bool:
        """Whether so many jobs fit only after others have ended. It is False if they can never fit."""
        most = self._namespaces.max_queued_jobs(name)
        return most is not None and jobs <= most < self._namespaces.queued_jobs(name) + jobs

    def check_room(self, name: str, jobs: int) -> None:
        """Refuses so many more unfinished jobs if the namespace would then have too many."""
        most = self._namespaces.max_queued_jobs(name)
        queued = self._namespaces.queued_jobs(name)
        if most is not None and queued + jobs > most:
            advice = "submit fewer at once" if jobs > most else "wait until some have ended, cancel some"
            raise Refused(
                f"the namespace {name} may have {plural(most, 'queued job')} and has {queued}, counting those that "
                f"run, so there is no room for {jobs} more; {advice}, or ask an operator to raise --max-queued"
            )


def _allowed_policies(namespace: Namespace) -> dict[str, tuple[str, ...]]:
    """For each field of a spec that the namespace restricts, the policies that it allows, weakest first."""
    allowed: dict[str, tuple[str, ...]] = {}
    if memory := namespace.weakest_memory_overuse:
        allowed["on_memory_overuse"] = MEMORY_POLICIES_BY_STRENGTH[MEMORY_POLICIES_BY_STRENGTH.index(memory) :]
    if cpu := namespace.weakest_cpu_overuse:
        allowed["on_cpu_overuse"] = CPU_POLICIES_BY_STRENGTH[CPU_POLICIES_BY_STRENGTH.index(cpu) :]
    return allowed


def _with_defaults(namespace: Namespace, spec: JobSpec) -> tuple[JobSpec, list[str]]:
    """Fills in what the submitter has left open. A spec cannot tell `warn` from no choice, so that is replaced too."""
    changes: dict[str, object] = {}
    warnings = []
    if spec.time_limit is None and (seconds := namespace.default_time_limit or namespace.max_time_limit):
        changes["time_limit"] = seconds
        warnings.append(
            f"the job names no time limit, so the namespace {namespace.name} gives it {format_duration(seconds)}"
        )
    for field, allowed in _allowed_policies(namespace).items():
        usable = [policy for policy in allowed if _can_have(spec, policy)]
        if getattr(spec, field) == "warn" and "warn" not in allowed and usable:
            changes[field] = usable[0]
            warnings.append(
                f"the namespace {namespace.name} does not allow the policy warn for {_RESOURCE_OF[field]} overuse, "
                f"so the job has {usable[0]}"
            )
    return spec.model_copy(update=changes) if changes else spec, warnings


def _can_have(spec: JobSpec, policy: str) -> bool:
    if spec.terminal:
        return policy in ("warn", "kill")
    return spec.rerun or policy != "retry"
