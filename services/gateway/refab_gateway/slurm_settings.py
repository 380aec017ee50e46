"""The gateway's settings for batch scripts, each of which is read from a REFAB_SLURM_* variable."""

from functools import cached_property

from pydantic import field_validator

from refab_common.contracts.api.slurm_site import SlurmSite
from refab_common.contracts.base import Model
from refab_common.contracts.jobs.slurm_names import Partition
from refab_common.contracts.matching import Selector
from refab_common.errors import BadInput
from refab_common.names import checked_name


class SlurmSettings(Model):
    """Each of the three lists has spaces between its entries."""

    slurm_partitions: str = ""
    """Entries such as `all` or `gpu:kind=a100,h100`. The first is the default."""
    slurm_accounts: str = ""
    """Entries such as `phys123:optics`, with an account and its namespace."""
    slurm_qos: str = ""
    """The first name is the default."""

    @cached_property
    def site(self) -> SlurmSite:
        partitions = _partitions(self.slurm_partitions)
        return SlurmSite(partitions=partitions, accounts=_accounts(self.slurm_accounts), qos=_qos(self.slurm_qos))

    @field_validator("slurm_partitions")
    @classmethod
    def _check_partitions(cls, text: str) -> str:
        _partitions(text)
        return text

    @field_validator("slurm_accounts")
    @classmethod
    def _check_accounts(cls, text: str) -> str:
        _accounts(text)
        return text

    @field_validator("slurm_qos")
    @classmethod
    def _check_qos(cls, text: str) -> str:
        _qos(text)
        return text


def _entries(text: str) -> dict[str, str | None]:
    """Returns the text after each name's colon, or None for a name that has no colon."""
    entries: dict[str, str | None] = {}
    for word in text.split():
        name, colon, value = word.partition(":")
        if checked_name(name) in entries:
            raise BadInput(f"{name} is listed twice")
        entries[name] = value if colon else None
    return entries


def _partitions(text: str) -> tuple[Partition, ...]:
    entries = _entries(text)
    selectors = {name: Selector.parse(value) for name, value in entries.items() if value is not None}
    for name, selector in selectors.items():
        if selector.relation != "=":
            raise BadInput(f"the partition {name} needs a label with its values; write it like {name}:kind=a,b")
    # A job may name several partitions, and a selector can offer a choice only among the values of one label.
    if len(labels := sorted({selector.key for selector in selectors.values()})) > 1:
        raise BadInput(f"all partitions must use the same label, and these use {' and '.join(labels)}")
    return tuple(Partition(name=name, require=(value,) if value else ()) for name, value in entries.items())


def _accounts(text: str) -> dict[str, str]:
    """An account without a colon is the namespace of the same name."""
    return {name: name if value is None else checked_name(value) for name, value in _entries(text).items()}


def _qos(text: str) -> tuple[str, ...]:
    return tuple(dict.fromkeys(map(checked_name, text.split())))
