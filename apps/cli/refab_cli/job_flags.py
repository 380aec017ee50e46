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
    commands do not pay for building them. If the command has an option of its own with the name of a job option, as
    `refab update` has the filter `--namespace`, that job option is left out.
    """

    job_options: list[JobFlag] | None = None
    """The job options that it takes. This is set when `params` is first read."""

    @property
    def params(self) -> list[Any]:
        if self.job_options is None:
            own_names = {parameter.name for parameter in self._params}
            self.job_options = [option for option in job_flags().values() if option.keyword not in own_names]
            self._params[:0] = self.job_parameters(self.job_options)
        return self._params

    @params.setter
    def params(self, params: list[Any]) -> None:
        self._params = params

    def job_parameters(self, options: list[JobFlag]) -> list[Any]:
        """Returns one parameter for each of the options, in their order."""
        return _parameters(options)

    def invoke(self, ctx: Any) -> Any:
        """Moves the job options to `ctx.meta["job_options"]`, because the function has no parameters for them."""
        given = ctx.meta["job_options"] = {}
        for option in self.job_options or ():
            value = ctx.params.pop(option.keyword)
            if value is True:
                given[option.keyword] = not option.flag.startswith("--no-")  # `--no-rerun` means rerun=False.
            elif value not in (None, (), []):
                given[option.keyword] = value
        return super().invoke(ctx)


def _parameters(options: list[JobFlag]) -> list[Any]:
    """Typer builds flags only from a function's signature, so this shows it a function that has the job options."""

    def command() -> None: ...

    command.__signature__ = Signature([_parameter(option) for option in options])  # type: ignore[attr-defined]
    app = typer.Typer(add_completion=False, rich_markup_mode=None)
    app.command()(command)
    parameters = typer.main.get_command(app).params
    for parameter, option in zip(parameters, options, strict=True):
        convert_without_pydantic(parameter, option.value_type.flag_type)
    return parameters


def _parameter(option: JobFlag) -> Parameter:
    flag = typer.Option(option.flag, metavar=option.metavar, help=option.help)
    annotation = Annotated[option.value_type.flag_type | None, flag]  # type: ignore[name-defined]
    return Parameter(option.keyword, Parameter.KEYWORD_ONLY, default=None, annotation=annotation)
