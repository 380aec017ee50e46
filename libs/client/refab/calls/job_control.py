"""Adds the client's methods that cancel, hold, release, requeue and signal jobs, by their id or by a filter."""

from typing import Any

from refab.connection import Connection
from refab.operations.jobs import States, change_jobs, filter_fields
from refab_common.contracts.jobs.signals import SignalTarget, signal_name
from refab_common.contracts.requests.scheduler import Changed
from refab_common.job_options.value_types import JobOrId


class JobControlCalls(Connection):
    """The part of `Client` that changes the state of jobs.

    Each method takes an id, a filter, or both. The filter is `name`, `user`, `namespace` and `state`, and selects
    among the jobs that the caller may change. With only an id, a method raises Refused if it changes no job. With a
    filter, it returns a count of 0.
    """

    def cancel(
        self,
        id: JobOrId | None = None,
        *,
        name: str | None = None,
        user: str | None = None,
        namespace: str | None = None,
        state: States | None = None,
    ) -> Changed:
        return self._change_jobs("cancel", id, filter_fields(name, user, namespace, state))

    def hold(
        self,
        id: JobOrId | None = None,
        *,
        stop: bool = False,
        name: str | None = None,
        user: str | None = None,
        namespace: str | None = None,
        state: States | None = None,
    ) -> Changed:
        """Keeps jobs from starting. With `stop`, it also stops and holds running ones, which uses up no retry."""
        options = {"stop": True} if stop else {}  # An older gateway refuses this key.
        return self._change_jobs("hold", id, filter_fields(name, user, namespace, state), **options)

    def release(
        self,
        id: JobOrId | None = None,
        *,
        name: str | None = None,
        user: str | None = None,
        namespace: str | None = None,
        state: States | None = None,
    ) -> Changed:
        return self._change_jobs("release", id, filter_fields(name, user, namespace, state))

    def requeue(
        self,
        id: JobOrId | None = None,
        *,
        name: str | None = None,
        user: str | None = None,
        namespace: str | None = None,
        state: States | None = None,
    ) -> Changed:
        """Stops the attempts of running jobs, and queues the jobs again without using up a retry.

        A job may call this for itself. It then runs again even if it exits before it is stopped.
        """
        return self._change_jobs("requeue", id, filter_fields(name, user, namespace, state))

    def signal(
        self,
        id: JobOrId | None,
        signal: str | int,
        *,
        to: SignalTarget = "main",
        step: int | None = None,
        name: str | None = None,
        user: str | None = None,
        namespace: str | None = None,
        state: States | None = None,
    ) -> Changed:
        """Sends a signal, such as "USR1", to running jobs. It returns before the signal has arrived.

        `to` chooses the process that the job's command started, all the others, or all of them. With `step`, the signal
        goes only to the tasks of that step of `srun`.
        """
        filters = filter_fields(name, user, namespace, state)
        options = {} if step is None else {"step": step}  # An older gateway refuses this key.
        return self._change_jobs("signal", id, filters, signal=signal_name(signal), to=to, **options)

    def _change_jobs(self, action: str, id: JobOrId | None, filters: dict[str, Any], **options: object) -> Changed:
        return self._perform(change_jobs(Changed, action, id, filters, **options))
