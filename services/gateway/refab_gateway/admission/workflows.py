"""Puts the jobs of a workflow's nodes to the admission webhook.

When the workflow service submits a node's job, it adds the node's priority to the job's own. The webhook is shown that
sum, because a limit on priorities would otherwise apply only to each part of it.
"""

from collections.abc import Sequence
from typing import NamedTuple

from refab_common.contracts.jobs import JobSpec
from refab_common.contracts.workflows import MOST_PRIORITY, Node, Task, extreme_priorities
from refab_common.validation import checked
from refab_gateway.admission.reviews import NewJob, review_group_priorities, review_new_jobs
from refab_gateway.auth.callers import Caller
from refab_gateway.backend import Backend


class NodeStep(NamedTuple):
    """One step of a node, with the priority that the workflow service will add to that of its job."""

    node: str | None
    task: Task
    added_priority: int


async def review_nodes(backend: Backend, caller: Caller, nodes: list[Node], owner: str, namespace: str) -> list[Node]:
    """Returns the nodes with their amended jobs."""
    await review_group_priorities(backend, caller, extreme_priorities(nodes), owner, namespace)
    steps = [
        NodeStep(node.name, task, node.priority if step == "job" else 0)
        for node in nodes
        for step, task in node.tasks().items()
    ]
    tasks = iter(await review_steps(backend, caller, steps, owner, namespace))
    return [node.model_copy(update={step: next(tasks) for step in node.tasks()}) for node in nodes]


async def review_steps(
    backend: Backend, caller: Caller, steps: Sequence[NodeStep], owner: str, namespace: str
) -> list[Task]:
    """Returns the amended tasks."""
    jobs = [
        NewJob(_summed(step), owner, step.task.namespace or namespace, "workflow-node", step.node) for step in steps
    ]
    specs = await review_new_jobs(backend, caller, jobs)
    return [_with_own_priority(step, spec) for step, spec in zip(steps, specs, strict=True)]


def _summed(step: NodeStep) -> JobSpec:
    priority = step.task.spec.priority + step.added_priority
    return step.task.spec.model_copy(update={"priority": max(-MOST_PRIORITY, min(priority, MOST_PRIORITY))})


def _with_own_priority(step: NodeStep, reviewed: JobSpec) -> Task:
    """Takes the added priority out again, so that the sum becomes the one that the webhook has allowed."""
    if reviewed.priority == _summed(step).priority:
        spec = reviewed.model_copy(update={"priority": step.task.spec.priority})
    else:
        spec = checked(JobSpec, **dict(reviewed) | {"priority": reviewed.priority - step.added_priority})
    return step.task.model_copy(update={"spec": spec})
