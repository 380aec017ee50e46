"""Lets a plugin keep a result that depends only on the nodes, and not on the jobs that run on them."""

from collections.abc import Callable
from typing import TypeVar

from refab.plugins import Plugin

SomePlugin = TypeVar("SomePlugin", bound=Plugin)
Result = TypeVar("Result")


def cached_until_nodes_change(method: Callable[[SomePlugin], Result]) -> Callable[[SomePlugin], Result]:
    """Decorates a plugin's method, so that it runs again only when `cluster.layout` has changed.

    That number rises when a node is added, or changes in a way that affects which jobs suit it, such as its labels.
    """
    attribute = f"{method.__name__}_cache"

    def cached(plugin: SomePlugin) -> Result:
        known: tuple[int, Result] | None = getattr(plugin, attribute, None)
        if known is None or known[0] != plugin.cluster.layout:
            known = (plugin.cluster.layout, method(plugin))
            setattr(plugin, attribute, known)
        return known[1]

    return cached
