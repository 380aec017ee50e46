"""Turns the partitions, account and QOS that a batch script names into its job's selectors and namespace.

A *QOS* is Slurm's quality of service, which a script asks for with `--qos`. Here, `site` is the operator's list of the
names that this cluster accepts, and has nothing to do with the site of a pool.
"""

from typing import NamedTuple

from refab_common.contracts.api.slurm_site import SlurmSite
from refab_common.contracts.jobs import JobSpec
from refab_common.contracts.jobs.slurm_names import Partition, SlurmNames
from refab_common.contracts.matching import Selector
from refab_common.contracts.requests.scheduler import ListNamespaces
from refab_common.errors import Refused
from refab_common.slurm.defaults import DEFAULT_PARTITION, DEFAULT_QOS
from refab_common.validation import checked
from refab_gateway.auth.callers import Caller
from refab_gateway.backend import Backend


class ResolvedJob(NamedTuple):
    spec: JobSpec
    namespace: str | None
    """None leaves the job in the namespace that it would get anyway."""
    warnings: tuple[str, ...] = ()


async def resolve_slurm_names(backend: Backend, caller: Caller, spec: JobSpec, namespace: str | None) -> ResolvedJob:
    """`namespace` is the one that the submission names, which overrides the script's account.

    The messages of the refusals begin as Slurm's do, because some tools look for those words.
    """
    if not (spec.tasks or spec.slurm_names):  # It is not a batch script.
        return ResolvedJob(spec, namespace)
    site = backend.slurm.site
    given = spec.slurm_names or SlurmNames()
    warnings: list[str] = []
    partitions = _choose_partitions(site, [one.name for one in given.partitions], warnings)
    account = given.account
    if account and not namespace:
        namespace = await _namespace_of(backend, caller, account, warnings)
    if account and site.accounts.get(account, account) != namespace:
        account = None
    names = SlurmNames(partitions=partitions, account=account, qos=_choose_qos(site, given.qos, warnings))
    changes = {"slurm_names": None if names == SlurmNames() else names}
    if not (selector := _selector_for_any(partitions)):
        return ResolvedJob(spec.model_copy(update=changes), namespace, tuple(warnings))
    # The spec is validated again, because the number and the length of its selectors are limited.
    spec = checked(JobSpec, **dict(spec) | changes | {"require": (*spec.require, selector)})
    return ResolvedJob(spec, namespace, tuple(warnings))


def _choose_partitions(site: SlurmSite, names: list[str], warnings: list[str]) -> tuple[Partition, ...]:
    if not site.partitions:
        if names and DEFAULT_PARTITION not in names:
            warnings.append(f"this cluster has no partition {','.join(names)}, so the job may run on any node")
        return ()
    known = {one.name: one for one in site.partitions}
    for name in names:
        if name not in known:
            raise Refused(f"Invalid partition name specified: {name}; this cluster has {', '.join(known)}")
    return tuple(known[name] for name in dict.fromkeys(names)) or site.partitions[:1]


def _selector_for_any(partitions: tuple[Partition, ...]) -> str | None:
    """Returns the selector for the nodes that are in at least one of the partitions, or None if all nodes are."""
    if not partitions or not all(one.require for one in partitions):
        return None
    selectors = [Selector.parse(one.require[0]) for one in partitions]
    values = sorted({value for selector in selectors for value in selector.values})
    return str(Selector(selectors[0].key, "=", tuple(values)))


async def _namespace_of(backend: Backend, caller: Caller, account: str, warnings: list[str]) -> str | None:
    accounts = backend.slurm.site.accounts
    namespace = accounts.get(account, account)
    if namespace in caller.user.namespaces:
        return namespace
    if caller.is_operator and any(one.name == namespace for one in (await backend.ask(ListNamespaces())).namespaces):
        return namespace
    if accounts:
        raise Refused(
            f"Invalid account or account/partition combination specified: you have no account {account}; "
            "`sacctmgr list account` shows yours"
        )
    warnings.append(f"you have no account {account}, so the job runs under your default one")
    return None


def _choose_qos(site: SlurmSite, name: str | None, warnings: list[str]) -> str | None:
    if not site.qos:
        if name not in (None, DEFAULT_QOS):
            warnings.append(f"this cluster has no QOS {name}, so that option is ignored")
        return None
    if name and name not in site.qos:
        raise Refused(f"Invalid qos specification: {name}; this cluster has {', '.join(site.qos)}")
    return name or site.qos[0]
