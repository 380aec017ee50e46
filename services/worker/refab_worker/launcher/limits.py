"""Holds one attempt to its request, as its overuse policy says."""

import signal

from refab_worker.launcher import processes
from refab_worker.launcher.meter import Meter, next_beat

NEVER = float("inf")
WATCH_SECONDS, THROTTLE_SECONDS = 0.5, 0.125
CPU_TOLERANCE, CPU_GRACE_SECONDS = 1.1, 0.25
"""Use is overuse once it is this far beyond the request: by the factor, and then by the seconds for each CPU."""


class Limits:
    def __init__(
        self,
        began: float,
        memory_bytes: float = NEVER,
        cpus: float = 1e6,
        on_memory_overuse: str = "warn",
        on_cpu_overuse: str = "warn",
        cpu_burst: float = 0,
    ) -> None:
        self._memory, self._cpus = memory_bytes, cpus
        self._policy = {"memory": on_memory_overuse, "cpu": on_cpu_overuse}
        self._burst_until = began + cpu_burst
        self._last, self._debt = (began, 0.0), 0.0
        self.overused: list[str] = []
        self.suspended: str | None = None
        """The resource for which it waits for its owner's word."""
        self.wake_at = NEVER
        """When its pause for throttling ends."""

    def judge(self, meter: Meter, now: float) -> bool:
        """Whether the job has to be killed."""
        if meter.peak > self._memory:
            self._note("memory")
        over = {"memory": meter.certain_peak > self._memory, "cpu": self._is_over_cpu(meter.cpu_seconds, now)}
        for resource in filter(over.get, over):
            self._note(resource)
            if self._policy[resource] == "suspend" and not self.suspended:
                self.suspended, self.wake_at = resource, NEVER
                processes.freeze()
        if self._policy["cpu"] == "throttle" and self._debt > 0 and not self.suspended:
            self.wake_at = now + self._debt / self._cpus
            processes.freeze()
        return over["memory"] and self._policy["memory"] in ("hold", "kill", "retry")

    def _is_over_cpu(self, used: float, now: float) -> bool:
        (then, used_then), self._last = self._last, (now, used)
        if now <= max(self._burst_until, then):
            return False
        throttled, after_burst = self._policy["cpu"] == "throttle", now - max(then, self._burst_until)
        rate = (used - used_then) / (now - then)
        self._debt = max(0, self._debt + (rate - self._cpus * (1 if throttled else CPU_TOLERANCE)) * after_burst)
        return self._debt > (0.02 if throttled else CPU_GRACE_SECONDS * max(1, self._cpus))

    def _note(self, resource: str) -> None:
        if resource not in self.overused:
            self.overused.append(resource)

    def finish(self, meter: Meter, now: float) -> None:
        if meter.peak > self._memory:
            self._note("memory")
        if self._is_over_cpu(meter.cpu_seconds, now):
            self._note("cpu")

    def look_at(self, now: float) -> float:
        """A policy that acts needs to look more often than an old job is sampled."""
        if self.suspended or self._policy["memory"] == self._policy["cpu"] == "warn":
            return NEVER
        if self._policy["cpu"] == "throttle" and "cpu" in self.overused:
            return (self.wake_at if self.wake_at < NEVER else now) + THROTTLE_SECONDS
        return next_beat(now, WATCH_SECONDS)

    def wake(self) -> None:
        self.wake_at = NEVER
        processes.signal_all(signal.SIGCONT)

    def resume(self) -> None:
        """From then on that overuse is only warned of."""
        if self.suspended:
            self._policy[self.suspended], self.suspended = "warn", None
            self.wake()

    def lift(self) -> None:
        """It is being ended, and must be free to act on its SIGTERM."""
        self._policy["cpu"] = "warn"
        if self._policy["memory"] == "suspend":
            self._policy["memory"] = "warn"
        self.suspended, self.wake_at = None, NEVER
