"""Runs the plugins of a policy, and keeps a plugin that fails from bringing the service down.

A *point* is an extension point: a moment at which the scheduler calls plugins, such as `filter` or `score`.
`refab.plugins.Plugin` documents the points, and the flags `crowding`, `lasting` and `fills`.
"""

import json
import sys
import traceback
from collections.abc import Callable, Iterator, Mapping, MutableMapping, Sequence
from dataclasses import dataclass
from math import inf
from pathlib import PurePath
from typing import Any, NoReturn

from refab.plugins import Cluster, Extension, Plugin, PluginOptions, Scheduler, Submission, Waiting
from refab.plugins.values import Rejection
from refab_common.contracts import events
from refab_common.contracts.policy import Point, Policy
from refab_common.contracts.requests.scheduler import PolicyView
from refab_common.core import Core, Records
from refab_common.errors import Refused

REPORT_SECONDS = 60
"""A plugin that keeps failing at one point is reported once in this many seconds."""
FAULTS = (Exception, SystemExit)
"""The errors that are caught when a plugin raises them."""


@dataclass(frozen=True)
class PluginProfile:
    """A policy that is ready to run: its plugins' classes, their checked options, and their order at each point."""

    classes: Mapping[str, type[Plugin]]
    options: Mapping[str, PluginOptions]
    points: Mapping[Point, tuple[str, ...]]
    weights: Mapping[str, float]
    policy: Policy

    @property
    def view(self) -> PolicyView:
        options = {name: values for name, one in self.options.items() if (values := one.model_dump(mode="json"))}
        return PolicyView.model_validate({"points": self.points, "weights": self.weights, "options": options})


class PluginState(MutableMapping[str, Any]):
    """One plugin's stored values. They are kept as JSON, so only an assignment changes one."""

    def __init__(self, records: Records[str], plugin: str) -> None:
        self._records = records
        self._prefix = f"{plugin} "

    def __getitem__(self, key: str) -> Any:
        return json.loads(self._records[self._key(key)])

    def __setitem__(self, key: str, value: Any) -> None:
        self._records.put(self._key(key), json.dumps(value))

    def __delitem__(self, key: str) -> None:
        if self._records.drop(self._key(key)) is None:
            raise KeyError(key)

    def _key(self, key: str) -> str:
        # A key that the database refused would fail every commit.
        if not (key.isprintable() and len(key) <= 512):
            raise ValueError(f"{key!r:.80} is no key: it must be printable, with 512 characters at most")
        return self._prefix + key

    def __iter__(self) -> Iterator[str]:
        return iter(sorted(key.removeprefix(self._prefix) for key in self._records if key.startswith(self._prefix)))

    def __len__(self) -> int:
        return sum(1 for _ in self)


@dataclass(frozen=True, slots=True)
class PluginEntry:
    """A running plugin, with the code that its rejections get and the weight of its scores."""

    name: str
    plugin: Plugin
    code: str
    weight: float


class BrokenPlugin:
    """A stand-in for a plugin that could not be set up, so that each of its decisions fails with that error."""

    crowding = lasting = fills = False

    def __init__(self, error: BaseException) -> None:
        self._error = error

    def __getattr__(self, name: str) -> Callable[..., NoReturn]:
        def fail(*arguments: object) -> NoReturn:
            raise RuntimeError(f"its setup failed: {_describe(self._error)}")

        return fail


class Plugins:
    """The running plugins. It makes them anew whenever the core is loaded, and reports the errors that they raise.

    `at` lists the plugins of each extension point in order. The `CycleRunner` calls those that place jobs.
    """

    def __init__(self, core: Core, profile: PluginProfile) -> None:
        self._core = core
        self.profile = profile
        self._states = Records(core, "plugin-states", str)

    def reindex(self, cluster: Cluster, scheduler: Scheduler) -> None:
        entries = {}
        for name, plugin_class in self.profile.classes.items():
            plugin: Any
            try:
                plugin = plugin_class(self.profile.options[name], PluginState(self._states, name), cluster, scheduler)
            except FAULTS as error:
                plugin = BrokenPlugin(error)
            entries[name] = PluginEntry(name, plugin, plugin_class.code or name, self.profile.weights.get(name, 0))
        self.entries = list(entries.values())
        self.at = {point: [entries[name] for name in names] for point, names in self.profile.points.items()}
        choosers = dict.fromkeys((*self.profile.points["filter"], *self.profile.points["score"]))
        self.pickers = [entries[name] for name in choosers if self.profile.classes[name].pick is not Plugin.pick]
        """The filters and scorers that also choose GPUs or regions within a node."""
        self._reported: dict[tuple[str, str], float] = {}

    def report_fault(self, entry: PluginEntry, point: str, error: BaseException, report: bool = True) -> Rejection:
        """Emit `plugin-raised`, and return the rejection that the failed call counts as."""
        now = self._core.now
        text = _describe(error)
        if report and self._reported.get((entry.name, point), -inf) <= now - REPORT_SECONDS:
            self._reported[entry.name, point] = now
            self._core.emit(events.PluginRaised(plugin=entry.name, point=point, error=text))
        advice = "it is tried again; an operator can mend the plugin or take it out of the policy"
        return Rejection(f"the plugin {entry.name} failed at {point}: {text}", advice, code="plugin-error")

    def admit(self, submission: Submission) -> tuple[str, ...]:
        """Raises Refused if a plugin rejects the submission. Otherwise it returns the plugins' warnings."""
        warnings = []
        for entry in self.at["admit"]:
            try:
                answer = expect(entry.plugin.admit(submission), Rejection, str)
            except FAULTS as error:
                raise Refused(self.report_fault(entry, "admit", error).message) from None
            if isinstance(answer, Rejection):
                raise Refused("; ".join(filter(None, (answer.message, answer.advice))))
            if answer:
                warnings.append(answer)
        return tuple(warnings)

    def extend(self, extension: Extension) -> list[Rejection]:
        """Returns the plugins' objections to longer time limits. A plugin that fails objects too."""
        objections = []
        for entry in self.at["extend"]:
            try:
                answer = expect(entry.plugin.extend(extension), Rejection)
            except FAULTS as error:
                answer = Rejection(self.report_fault(entry, "extend", error).message)
            if answer:
                objections.append(answer)
        return objections

    def rank(self, waiting: Waiting, report: bool = True) -> tuple[float, ...]:
        """Joins the values of the `order` plugins into one rank. A plugin that fails puts the job last."""
        rank: list[float] = []
        for entry in self.at["order"]:
            try:
                answer = entry.plugin.order(waiting)
                values = answer if isinstance(answer, tuple) else (answer or 0,)
                if not -inf <= sum(values) <= inf:  # It is NaN.
                    raise ValueError(f"it returned {answer!r}")
            except FAULTS as error:
                self.report_fault(entry, "order", error, report)
                values = (sys.float_info.max,)
            rank += values
        return (*rank, waiting.submission)

    def notify(self, entries: Sequence[PluginEntry], method: str, *arguments: object) -> None:
        """Call a method whose result does not matter on each of the plugins."""
        for entry in entries:
            try:
                getattr(entry.plugin, method)(*arguments)
            except FAULTS as error:
                self.report_fault(entry, method.replace("_", "-"), error)


def expect(answer: Any, *kinds: type) -> Any:
    """Returns a plugin's answer, after checking that it is None or of one of the types."""
    if answer is not None and not isinstance(answer, kinds):
        raise TypeError(f"it returned {answer!r:.80}, not None or {' or '.join(kind.__name__ for kind in kinds)}")
    return answer


def _describe(error: BaseException) -> str:
    frame = traceback.extract_tb(error.__traceback__)[-1]
    where = "" if "refab_scheduler/domain" in frame.filename else f" ({PurePath(frame.filename).name}:{frame.lineno})"
    return f"{type(error).__name__}: {str(error)[:500]}{where}".encode(errors="replace").decode().replace("\0", "")
