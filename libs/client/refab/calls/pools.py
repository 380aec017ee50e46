"""Adds the client's methods for pools, which get workers by submitting batch jobs (pilots) to another scheduler."""

from refab.connection import Connection, new_key, path_segment
from refab_common.contracts.api.pools import NewPool
from refab_common.contracts.pools import Pool, Pools, PoolView
from refab_common.units import parse_size
from refab_common.validation import checked


class PoolCalls(Connection):
    """The part of `Client` that is about pools."""

    def pools(self) -> list[PoolView]:
        return list(self._call(Pools, "/pools").pools)

    def add_pool(self, name: str, provider: str, *, memory: str | None = None, **fields: object) -> PoolView:
        """`fields` are those of a `Pool`, such as `workers`, `max_workers` and `walltime`."""
        sized = fields if memory is None else fields | {"memory_bytes": parse_size(memory)}
        pool = checked(Pool, name=name, provider=provider, **sized)
        return self._call(PoolView, "/pools", NewPool(pool=pool, key=new_key()).model_dump(mode="json"))

    def remove_pool(self, name: str, now: bool = False) -> PoolView:
        """Removes a pool, which is listed until its pilots have ended.

        Running jobs finish first, unless `now` is set.
        """
        return self._call(PoolView, f"/pools/{path_segment(name)}/{'remove-now' if now else 'remove'}", {})

    def resume_pool(self, name: str) -> PoolView:
        """Lets a pool that has stopped after failures submit pilots again."""
        return self._call(PoolView, f"/pools/{path_segment(name)}/resume", {})
