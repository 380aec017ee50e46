"""Adds the client's methods that say what jobs have used."""

import logging
from collections.abc import Callable
from pathlib import PurePosixPath

from refab.connection import Connection, checked_id, with_query
from refab_common.contracts.jobs import JobSpec
from refab_common.contracts.usage import Profile, Series
from refab_common.job_options.value_types import JobOrId
from refab_common.job_options.value_types import is_auto as is_auto
from refab_common.units import format_size, plural

log = logging.getLogger(__name__)


class UsageCalls(Connection):
    """The part of `Client` that is about measured memory and CPU time."""

    def usage_series(self, id: JobOrId, attempt: int | None = None) -> Series:
        """Returns memory and CPU time over the life of the job's last attempt, or of the given one."""
        return self._call(Series, with_query(f"/jobs/{checked_id(id)}/usage", attempt=attempt))

    def usage_profile(self, name: str, owner: str | None = None) -> Profile:
        """Returns what recent jobs of this name have used. They are your own, unless an owner is given."""
        return self._call(Profile, with_query("/usage", name=name, owner=owner))

    def with_suggested_memory(self, spec: JobSpec, tell: Callable[[str], None] = log.info) -> JobSpec:
        """Returns the spec with the memory that past runs of its name suggest, or unchanged if there were none.

        `tell` is called with a sentence for the user about the amount that was chosen.
        """
        name = spec.name or PurePosixPath(spec.command[0]).name[:256]
        profile = self.usage_profile(name)
        size = profile.suggested_memory_bytes or spec.memory_bytes
        basis = plural(profile.attempts, "past run") if profile.attempts else "no past run"
        tell(f"asking for {format_size(size)} of memory, with {basis} of {name} to go by")
        return spec.model_copy(update={"memory_bytes": size})
