"""Gives `refab submit` and `refab run` a flag for each job option in `refab_common.job_options`."""

from inspect import Parameter, Signature
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer.core import TyperCommand

if TYPE_CHECKING:
    from refab_common.job_option_table import JobOption

GivenOptions = dict[str, Any]
"""The job options on the command line, by their keywords in `Client.submit`. Those not given are left out."""


class JobCommand(TyperCommand):
    """A command that takes the job options before its own.

    The table of options needs pydantic, which is slow to import. So the flags are added only when this command's
    parameters are first used, and `refab --help` and the other commands do not pay for them.
    """

    _has_job_flags = False

    @property
    def params(self) -> list[Any]:
        if not self._has_job_flags:
            self._has_job_flags = True
            self._params[:0] = _job_flags()
        return self._params

    @params.setter
    def params(self, params: list[Any]) -> None:
        self._params = params

    def invoke(self, ctx: Any) -> Any:
        """Moves the job options to `ctx.meta["job_options"]`, because the function has no parameters for them."""
        from refab_common.job_option_table import options_in

        given = ctx.meta["job_options"] = {}
        for option in options_in("command"):
            value = ctx.params.pop(option.keyword)
            if value is True:
                given[option.keyword] = not option.default  # `--no-rerun` means rerun=False.
            elif value not in (None, (), []):
                given[option.keyword] = value
        return super().invoke(ctx)


def _job_flags() -> list[Any]:
    """Typer builds flags only from a function's signature, so this shows it a function that has the job options."""
    from refab_common.job_option_table import options_in

    def command() -> None: ...

    command.__signature__ = Signature([_parameter(option) for option in options_in("command")])  # type: ignore[attr-defined]
    app = typer.Typer(add_completion=False, rich_markup_mode=None)
    app.command()(command)
    return typer.main.get_command(app).params


def _parameter(option: "JobOption") -> Parameter:
    value_type = option.declared.value
    help = option.declared.help
    if value_type.flag_type == list[str]:
        help += " Repeatable."
    if option.default_text:
        help += f"  [default: {option.default_text}]"
    flag = typer.Option(option.flag, metavar=option.metavar, help=help)
    annotation = Annotated[value_type.flag_type | None, flag]  # type: ignore[name-defined]
    return Parameter(option.keyword, Parameter.KEYWORD_ONLY, default=None, annotation=annotation)
