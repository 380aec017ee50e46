"""Reads a policy and finds its plugins. That opens files and imports code, so it is no part of the core.

A *point* is an extension point: a moment at which the scheduler calls plugins, such as `filter` or `score`. A plugin's
`stage` is its default place in the order at each point.
"""

from collections.abc import Collection, Sequence
from difflib import get_close_matches
from functools import cache
from importlib.metadata import EntryPoint, entry_points
from pathlib import Path
from typing import Any, get_args, get_type_hints

from pydantic import ValidationError

from refab.plugins import API_VERSION, Plugin, PluginOptions
from refab_common.contracts.policy import Point, Policy
from refab_common.errors import BadInput
from refab_common.text_files.yaml_file import YamlFile, suggest
from refab_common.validation import describe_errors, find_causes, format_location
from refab_scheduler.domain.framework import PluginProfile
from refab_scheduler.plugins.presets import BUILT_IN, ESSENTIAL, PRESETS

ENTRY_POINT_GROUP = "refab.plugins"
OTHERS = "..."
"""In a policy's `order`, this stands for all the plugins that the list does not name."""


class BadPolicy(BadInput):
    """A mistake in a policy. `at` says where it is, so that the reader of a file can name the line."""

    def __init__(self, at: tuple[int | str, ...], cause: str) -> None:
        super().__init__(f"policy: {format_location(at)}: {cause}")
        self.at = at
        self.cause = cause


def find_policy(text: str) -> Policy:
    """`text` is the name of a built-in policy, JSON, or the path of a YAML file. The result is known to load."""
    if text in PRESETS:
        return Policy(extends=text)
    if text.lstrip().startswith("{"):
        try:
            policy = Policy.model_validate_json(text)
        except ValidationError as error:
            raise BadInput(f"policy: {describe_errors(error)}") from None
        load_profile(policy)
        return policy
    if not Path(text).exists():
        raise BadInput(f"there is no policy or policy file {text!r}; {suggest(text, PRESETS)}")
    file = YamlFile(Path(text))
    policy = file.read(Policy)
    try:
        load_profile(policy)
    except BadPolicy as error:
        raise file.error(error.at, error.cause) from None
    return policy


def load_profile(policy: Policy) -> PluginProfile:
    """Makes a policy ready to run: it finds the classes of its plugins, checks their options and orders them."""
    if policy.extends not in PRESETS:
        raise BadPolicy(("extends",), f"there is no policy {policy.extends!r}; {_advice(policy.extends, PRESETS)}")
    preset = PRESETS[policy.extends]
    given = {name: preset.get(name, {}) | policy.plugins.get(name, {}) for name in preset | policy.plugins}
    for at, name in enumerate(policy.disable):
        if name in ESSENTIAL:
            raise BadPolicy(("disable", at), f"{name} keeps nodes from being overfilled, and cannot be disabled")
        if given.pop(name, None) is None and name not in BUILT_IN:
            raise BadPolicy(("disable", at), f"the policy has no plugin {name!r}; {_advice(name, given)}")
    classes = {name: _find(name) for name in given}
    points = {point: _arrange(point, classes, policy.order.get(point, ())) for point in get_args(Point)}
    for name in policy.weights.keys() - points["score"]:
        raise BadPolicy(("weights", name), f"{name!r} is not one of its scorers; {_advice(name, points['score'])}")
    weights = {name: policy.weights.get(name, classes[name].weight) for name in points["score"]}
    options = {name: _options(name, classes[name], given[name]) for name in given}
    return PluginProfile(classes, options, points, weights, policy)


def _advice(name: str, known: Collection[str]) -> str:
    close = get_close_matches(name, known, n=1)
    return f"did you mean {close[0]!r}?" if close else f"choose from: {', '.join(known) or 'none'}"


def _find(name: str) -> type[Plugin]:
    if name in BUILT_IN:
        return BUILT_IN[name]
    at = ("plugins", name)
    installed = entry_points(group=ENTRY_POINT_GROUP)
    if name not in installed.names and ":" not in name:
        known = [*BUILT_IN.keys() - ESSENTIAL.keys(), *installed.names]
        raise BadPolicy(at, f"no installed package has this plugin; {_advice(name, sorted(known))}")
    try:
        found = (installed[name] if name in installed.names else EntryPoint(name, name, ENTRY_POINT_GROUP)).load()
    except Exception as error:
        raise BadPolicy(at, f"it cannot be imported: {type(error).__name__}: {error}") from None
    if not (isinstance(found, type) and issubclass(found, Plugin)):
        raise BadPolicy(at, "it is not a subclass of refab.plugins.Plugin")
    if found.api_version > API_VERSION:
        raise BadPolicy(at, f"it needs version {found.api_version} of the plugin API; this Refab has {API_VERSION}")
    if not any(_serves(found, point) for point in get_args(Point)):
        raise BadPolicy(at, f"it defines the method of no point; they are {', '.join(get_args(Point))}")
    return found


def _serves(plugin_class: type[Plugin], point: str) -> bool:
    methods = ("reserve", "unreserve") if point == "reserve" else (point.replace("-", "_"),)
    return any(getattr(plugin_class, method) is not getattr(Plugin, method) for method in methods)


def _arrange(point: Point, classes: dict[str, type[Plugin]], wanted: Sequence[str]) -> tuple[str, ...]:
    """The plugins that serve the point, in the order that the policy wants, or else by their stages."""
    serving = sorted((name for name in classes if _serves(classes[name], point)), key=lambda name: classes[name].stage)
    for index, name in enumerate(wanted):
        at = ("order", point, index)
        if name in wanted[:index]:
            raise BadPolicy(at, f"{name!r} is named twice")
        if name != OTHERS and name not in serving:
            raise BadPolicy(at, f"{name!r} is not switched on at this point; {_advice(name, serving)}")
    cut = wanted.index(OTHERS) if OTHERS in wanted else len(wanted)
    names = (*wanted[:cut], *(name for name in serving if name not in wanted), *wanted[cut + 1 :])
    # A `crowding` filter objects to the other jobs on a node. Such filters run last, because room is made only on nodes
    # that have passed all the others.
    return tuple(sorted(names, key=lambda name: point == "filter" and classes[name].crowding))


@cache  # Evaluating type hints is most of the cost of loading a policy.
def _options_model(plugin_class: type[Plugin]) -> type[PluginOptions]:
    annotated = get_type_hints(plugin_class)["options"]
    return PluginOptions if annotated is Any else annotated


def _options(name: str, plugin_class: type[Plugin], values: dict[str, Any]) -> PluginOptions:
    model = _options_model(plugin_class)  # type: ignore[arg-type]  # mypy does not see that a class is hashable.
    for key in values.keys() - model.model_fields.keys():
        raise BadPolicy(("plugins", name, key), f"{name} has no such option; {_advice(key, model.model_fields)}")
    try:
        return model.model_validate(values)
    except ValidationError as error:
        at, cause = next(iter(find_causes(error).items()))
        raise BadPolicy(("plugins", name, *at), cause) from None
