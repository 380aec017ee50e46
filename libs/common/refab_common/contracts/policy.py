"""What operators tell the scheduler: which plugins decide, and what each namespace may do."""

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from refab_common.contracts.base import Amount, Name, UserModel
from refab_common.contracts.matching import Selectors, Words

DEFAULT_NAMESPACE = "default"

Point = Literal["admit", "order", "filter", "score", "reserve", "permit", "after-failure", "after-start", "after-end"]
Options = Annotated[dict[str, Any], BeforeValidator(lambda options: options or {})]


class Policy(UserModel):
    extends: str = "default"
    """The built-in policy that this one changes."""
    plugins: dict[str, Options] = Field(default_factory=dict)
    """Switched on at all their points, by entry point name or `module:Class`, each with its options."""
    disable: Words = ()
    order: dict[Point, Words] = Field(default_factory=dict)
    """`...` stands for the plugins that are not named. Left out, they follow."""
    weights: dict[str, Annotated[float, Field(ge=0, le=10**6)]] = Field(default_factory=dict)


class Namespace(UserModel):
    """The quotas count what is allocated at one time."""

    name: Name
    max_cpus: Amount | None = None
    max_memory_bytes: int | None = Field(default=None, ge=0, le=2**60)
    max_gpus: Amount | None = None
    max_jobs: int | None = Field(default=None, ge=0)
    max_priority: int | None = None
    require: Selectors = ()
    """Every job of the namespace needs these too."""
    tolerations: Words | None = None
    """The keys of the taints that its jobs may tolerate. None allows all."""

    def allows(self, taint_key: str) -> bool:
        return self.tolerations is None or taint_key in self.tolerations
