"""Maps the words of a Slurm site to Refab's. There is one partition of all nodes, and an account is a namespace."""

from typing import NamedTuple

from refab_slurm.gateway import Gateway, Json

CLUSTER_NAME = "refab"
QOS = "normal"
"""Refab has no qualities of service, so every job is shown with Slurm's default one."""


class Partition(NamedTuple):
    name: str
    is_default: bool

    def has_node(self, node: Json) -> bool:
        return True


class Site:
    """The partitions and accounts of the cluster to which a command is connected."""

    def __init__(self, gateway: Gateway) -> None:
        self._gateway = gateway

    def partitions(self) -> list[Partition]:
        return [Partition("main", is_default=True)]

    def partition_named(self, name: str | None) -> Partition:
        """Returns the partition that a job gets for this name. Scripts from other sites get the default one."""
        default = next(one for one in self.partitions() if one.is_default)
        return next((one for one in self.partitions() if one.name == name), default)

    def partition_of(self, job: Json) -> str:
        return self.partition_named(None).name

    def account_of(self, namespace: str) -> str:
        return namespace

    def accounts(self) -> list[str]:
        """Returns the accounts under which the user may submit, the default one first."""
        namespaces = list(self._gateway.user["namespaces"])
        if self._gateway.user["role"] == "operator":
            namespaces += [one["name"] for one in self._gateway.get("/namespaces")["namespaces"]]
        return list(map(self.account_of, dict.fromkeys(namespaces)))

    def namespace_of(self, account: str) -> str | None:
        """Returns None for an account that the cluster does not know, such as one from another site."""
        known = [one["name"] for one in self._gateway.get("/namespaces")["namespaces"]]
        return account if account in (*known, *self._gateway.user["namespaces"]) else None
