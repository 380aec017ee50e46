"""Gives `refab submit` and `refab run` a flag for each job option in `refab_common.job_options`."""

from inspect import Parameter, Signature
from typing import Annotated, Any

import typer
from typer.core import TyperCommand

from refab_cli.parameters import convert_without_pydantic
from refab_common.errors import BadInput
from refab_common.job_options.flags import JobFlag, job_flags

GivenOptions = dict[str, Any]
"""The job options on the command line, by their keywords in `Client.submit`. Those not given are left out."""

SANDBOX_OPTIONS = {"sandbox", "disk", "input", "new_files", "checkpoint", "checkpoint_signal", "checkpoint_exit_code"}
"""The job options that ask for a sandbox or imply one."""


def parse_variables(words: list[str] | None, option: str) -> dict[str, str]:
    for word in words or ():
        if "=" not in word[1:] or word.startswith("="):
            raise BadInput(f"{option} {word!r} does not set a variable; write NAME=VALUE")
    return dict(word.split("=", 1) for word in words or ())


class JobCommand(TyperCommand):
    """A command that takes the job options before its own.

    The flags are added only when this command's parameters are first used, so that `refab --help` and the other
    commands do not pay for building them.
    """

    _has_job_flags = False

    @property
    def params(self) -> list[Any]:
        if not self._has_job_flags:
            self._has_job_flags = True
            self._params[:0] = self.job_parameters()
        return self._params

    @params.setter
    def params(self, params: list[Any]) -> None:
        self._params = params

    def job_parameters(self) -> list[Any]:
        """One parameter for each of `job_flags`, in their order."""
        return _parameters()

    def invoke(self, ctx: Any) -> Any:
        """Moves the job options to `ctx.meta["job_options"]`, because the function has no parameters for them."""
        given = ctx.meta["job_options"] = {}
        for option in job_flags().values():
            value = ctx.params.pop(option.keyword)
            if value is True:
                given[option.keyword] = not option.flag.startswith("--no-")  # `--no-rerun` means rerun=False.
            elif value not in (None, (), []):
                given[option.keyword] = value
        return super().invoke(ctx)


def _parameters() -> list[Any]:
    """Typer builds flags only from a function's signature, so this shows it a function that has the job options."""

    def command() -> None: ...

    command.__signature__ = Signature([_parameter(option) for option in job_flags().values()])  # type: ignore[attr-defined]
    app = typer.Typer(add_completion=False, rich_markup_mode=None)
    app.command()(command)
    parameters = typer.main.get_command(app).params
    for parameter, option in zip(parameters, job_flags().values(), strict=True):
        convert_without_pydantic(parameter, option.value_type.flag_type)
    return parameters


def _parameter(option: JobFlag) -> Parameter:
    flag = typer.Option(option.flag, metavar=option.metavar, help=option.help)
    annotation = Annotated[option.value_type.flag_type | None, flag]  # type: ignore[name-defined]
    return Parameter(option.keyword, Parameter.KEYWORD_ONLY, default=None, annotation=annotation)
