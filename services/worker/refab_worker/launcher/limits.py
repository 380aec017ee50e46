"""Applies a job's overuse policy when it uses more memory or CPU time than it asked for.

The policy names an action for each resource, such as `warn`, `throttle`, `suspend` or `kill`. A `Meter` holds the job's
measured usage, and times are on the monotonic clock.
"""

import signal
from typing import NamedTuple

from refab_worker.launcher import processes
from refab_worker.launcher.meter import Meter, next_multiple

NEVER = float("inf")
WATCH_SECONDS, THROTTLE_SECONDS = 0.5, 0.125
"""How often a job is measured if its policy acts on overuse, and if it is being throttled."""
CPU_TOLERANCE, CPU_GRACE_SECONDS = 1.1, 0.25
"""CPU time beyond 1.1 times the request is excess. It counts as overuse once there is 0.25 s of it for each CPU."""
KILLING_POLICIES = ("hold", "kill", "retry")


class LimitSettings(NamedTuple):
    """The field `limits` of a `run` order: what the job asked for, and the fields of its `Overuse`."""

    memory_bytes: float = NEVER
    cpus: float = 1e6
    on_memory_overuse: str = "warn"
    on_cpu_overuse: str = "warn"
    cpu_burst: float = 0
    """For how many seconds after its start the job may use any amount of CPU time."""


class Limits:
    """One attempt's request for memory and CPUs, with the policy for exceeding each.

    It suspends and throttles the job's processes itself, and tells `Attempt` when the job has to be killed.
    """

    def __init__(self, began: float, settings: LimitSettings) -> None:
        self._memory = settings.memory_bytes
        self._cpus = settings.cpus
        self._policy = {"memory": settings.on_memory_overuse, "cpu": settings.on_cpu_overuse}
        self._policy["gpu-memory"] = settings.on_memory_overuse
        self._burst_until = began + settings.cpu_burst
        self._last = (began, 0.0)
        """The time of the last measurement, and the CPU seconds that the job had used by then."""
        self._excess_cpu_seconds = 0.0
        self.overused: list[str] = []
        """The resources of which the job has used too much at some time."""
        self.suspended: str | None = None
        """The resource for whose overuse the job is suspended, until its owner resumes it."""
        self.wake_at = NEVER
        """When a job that was paused for throttling continues."""
        self.has_paused = False
        """Whether it has ever sent SIGSTOP to the launcher's descendants."""

    def apply(self, meter: Meter, now: float) -> bool:
        """Applies the policies to the meter's latest figures. Returns whether the job has to be killed."""
        if meter.peak > self._memory:
            self._record_overuse("memory")
        over = {"memory": meter.certain_peak > self._memory, "cpu": self._is_over_cpu(meter.cpu_seconds, now)}
        for resource in (resource for resource, is_over in over.items() if is_over):
            self._record_overuse(resource)
            self._suspend_if_asked(resource)
        if self._policy["cpu"] == "throttle" and self._excess_cpu_seconds > 0 and not self.suspended:
            self._pause(until=now + self._excess_cpu_seconds / self._cpus)
        return over["memory"] and self._policy["memory"] in KILLING_POLICIES

    def apply_to_gpu_overuse(self) -> bool:
        """Applies the memory policy to a job that has exceeded its share of a GPU. Returns whether to kill it."""
        self._suspend_if_asked("gpu-memory")
        return self._policy["gpu-memory"] in KILLING_POLICIES

    def _suspend_if_asked(self, resource: str) -> None:
        if self._policy[resource] == "suspend" and not self.suspended:
            self.suspended = resource
            self._pause(until=NEVER)

    def _pause(self, until: float) -> None:
        self.wake_at = until
        self.has_paused = True
        processes.freeze()

    def acts_on_memory(self, meter: Meter) -> bool:
        """Whether `apply` would stop or suspend the job for its memory."""
        return meter.certain_peak > self._memory and self._policy["memory"] != "warn" and not self.suspended

    def _is_over_cpu(self, used: float, now: float) -> bool:
        then, used_then = self._last
        self._last = (now, used)
        if now <= max(self._burst_until, then):
            return False
        throttled = self._policy["cpu"] == "throttle"
        excess_rate = (used - used_then) / (now - then) - self._cpus * (1 if throttled else CPU_TOLERANCE)
        seconds = now - max(then, self._burst_until)
        self._excess_cpu_seconds = max(0, self._excess_cpu_seconds + excess_rate * seconds)
        return self._excess_cpu_seconds > (0.02 if throttled else CPU_GRACE_SECONDS * max(1, self._cpus))

    def _record_overuse(self, resource: str) -> None:
        if resource not in self.overused:
            self.overused.append(resource)

    def finish(self, meter: Meter, now: float) -> None:
        if meter.peak > self._memory:
            self._record_overuse("memory")
        if self._is_over_cpu(meter.cpu_seconds, now):
            self._record_overuse("cpu")

    def measure_at(self, now: float) -> float:
        """When the policy next needs a measurement. One that acts needs them more often than the monitor does."""
        if self.suspended or self._policy["memory"] == self._policy["cpu"] == "warn":
            return NEVER
        if self._policy["cpu"] == "throttle" and "cpu" in self.overused:
            return (self.wake_at if self.wake_at < NEVER else now) + THROTTLE_SECONDS
        return next_multiple(now, WATCH_SECONDS)

    def wake(self) -> None:
        self.wake_at = NEVER
        processes.signal_all(signal.SIGCONT)

    def resume(self) -> None:
        """Continues a suspended job. From now on, its overuse of that resource only causes a warning."""
        if self.suspended:
            self._policy[self.suspended] = "warn"
            self.suspended = None
            self.wake()

    def lift(self) -> None:
        """Stops pausing the job. It is being ended, and must be able to act on its SIGTERM."""
        self._policy["cpu"] = "warn"
        for resource in ("memory", "gpu-memory"):
            if self._policy[resource] == "suspend":
                self._policy[resource] = "warn"
        self.suspended = None
        self.wake_at = NEVER
