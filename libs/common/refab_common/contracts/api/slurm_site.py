"""The HTTP API's model of what the operator has set up for Slurm's users."""

from pydantic import Field

from refab_common.contracts.base import Model
from refab_common.contracts.jobs.slurm_names import Partition


class SlurmSite(Model):
    """The names that batch scripts may use. While one of the three is empty, any name of that kind is accepted."""

    partitions: tuple[Partition, ...] = ()
    """The first is the default."""
    accounts: dict[str, str] = Field(default_factory=dict)
    """The namespace of each account. The name of a namespace is an account too."""
    qos: tuple[str, ...] = ()
    """The first is the default."""
