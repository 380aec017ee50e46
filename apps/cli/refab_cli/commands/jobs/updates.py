"""The commands that give submitted jobs new options: `refab update` and `refab rescue`."""

from typing import TYPE_CHECKING, Annotated, Any

import typer

import refab
from refab_cli.changes import change_each, finish_changes
from refab_cli.commands.jobs.control import Ids, NamespaceFilter, StateFilter, UserFilter, given_filters
from refab_cli.job_flags import GivenOptions, JobCommand
from refab_cli.output import escaped, notice, print_result, say
from refab_cli.parameters import JsonFlag, WaitFlag, argument, flag, option
from refab_common.errors import BadInput
from refab_common.job_options.flags import JobFlag, job_flags
from refab_common.job_options.updatable import UPDATABLE_FIELDS, why_not_updatable
from refab_common.units import plural

if TYPE_CHECKING:
    from refab_common.contracts.requests.updates import Updated

Reset = Annotated[list[str] | None, option("OPTION", "Give this option its default again, as in --reset time.")]

_STATE_OF_GROUP = {
    "changed": "waiting or held",
    "unsubmitted": "not yet submitted",
    "recalled": "being taken back from a worker",
    "running-changed": "running",
    "running-unchanged": "running",
    "ended": "ended",
}

app = typer.Typer()


class UpdateCommand(JobCommand):
    """A command that takes the job options which can be updated.

    It takes the other job options too, without showing them, so that it can say why they are refused.
    """

    def job_parameters(self, options: list[JobFlag]) -> list[Any]:
        parameters = super().job_parameters(options)
        for parameter, job_flag in zip(parameters, options, strict=True):
            parameter.hidden = job_flag.field not in UPDATABLE_FIELDS
            parameter.help = job_flag.help.partition("  [default: ")[0]
        return parameters


def _new_options(context: typer.Context) -> GivenOptions:
    options: GivenOptions = context.meta["job_options"]
    for keyword in options:
        if job_flags()[keyword].field not in UPDATABLE_FIELDS:
            raise BadInput(why_not_updatable(job_flags()[keyword].flag))
    return options


@app.command(cls=UpdateCommand)
def update(
    context: typer.Context,
    ids: Ids = None,
    reset: Reset = None,
    waiting_only: Annotated[bool, flag("--waiting-only", "Leave running jobs as they are.")] = False,
    where_name: Annotated[str | None, option("TEXT", "Choose the jobs that have this name now.")] = None,
    user: UserFilter = None,
    namespace: NamespaceFilter = None,
    state: StateFilter = None,
    json: JsonFlag = False,
) -> None:
    """Change the options of jobs that have not ended.

    A job keeps its id and the jobs that wait for it. A running job can get only a new --time, which counts from its
    start, or a new --name. To choose jobs by the name that they have, use --where-name.
    """
    options = _new_options(context)
    if not (options or reset):
        raise BadInput("nothing to change; give at least one option, such as --time")
    filters = given_filters(ids, where_name, user, namespace, state, name_flag="--where-name")
    filters["where_name"] = filters.pop("name", None)
    targets = ids or [""]  # Without an id, one request covers all the jobs that match.
    client = refab.Client()
    replies = []
    for updated in change_each(
        targets,
        lambda id: client.update(id or None, reset=reset or (), waiting_only=waiting_only, **filters, **options),
    ):
        replies.append(updated)
        for warning in updated.warnings:
            notice(f"warning: {warning}")
        if not json:
            _print_update(updated)
    finish_changes(targets, replies, json)


def _print_update(updated: "Updated") -> None:
    groups = updated.groups
    if len(groups) == 1 and updated.id and groups[0].ids == updated.id:
        say(f"Updated {updated.id}: {escaped(groups[0].message)}")
        return
    count = plural(updated.jobs, "job")
    say(f"Updated {updated.id} ({count})" if updated.id else f"Updated {count}")
    for group in groups:
        jobs = f"{group.jobs} {_STATE_OF_GROUP[group.result]}" + (f" ({group.ids})" if group.ids else "")
        say(f"  {jobs}: {escaped(group.message)}" if group.jobs else f"  {escaped(group.message)}")


@app.command(cls=UpdateCommand)
def rescue(
    context: typer.Context,
    id: Annotated[str, argument("ID", "Name a workflow, an array or a job.")],
    reset: Reset = None,
    wait: WaitFlag = False,
    json: JsonFlag = False,
) -> None:
    """Run again what failed or never ran.

    The id stays the same, and the jobs that run again get the options that you give. A workflow's files are read
    again, so corrections count. A job or an array is otherwise as it was submitted. To give the options to only one
    node of a workflow, name that node or its job.
    """
    from refab_cli.following import check_succeeded, wait_with_bar

    options = _new_options(context)
    client = refab.Client()
    rescued = client.rescue(id, reset=reset or (), **options)
    for warning in rescued.warnings:
        notice(f"warning: {warning}")
    print_result(json, rescued, f"Rescued {rescued.id} ({plural(rescued.jobs, 'job')} to run)")
    if wait:
        check_succeeded(client, [rescued.id], wait_with_bar(client, [rescued.id]))
