"""Makes `help()` and `inspect.signature` list the job options as keywords of the client's methods that submit jobs."""

from collections.abc import Callable
from inspect import Parameter, signature
from typing import Any, TypeVar

from refab_common.submission.job_option_table import JobOption, options_in

Method = TypeVar("Method", bound=Callable[..., Any])


def with_job_keywords(method: Method) -> Method:
    """Shows each job option in place of the method's `**options`. A parameter that the method names itself is kept."""
    original = signature(method)
    positional = [one for one in original.parameters.values() if one.kind == Parameter.POSITIONAL_OR_KEYWORD]
    keywords = {option.keyword: _parameter(option) for option in options_in("python")}
    keywords |= {one.name: one for one in original.parameters.values() if one.kind == Parameter.KEYWORD_ONLY}
    method.__signature__ = original.replace(parameters=[*positional, *keywords.values()])  # type: ignore[attr-defined]
    del method.__annotations__["options"]
    method.__annotations__ |= {name: one.annotation for name, one in keywords.items()}
    return method


def _parameter(option: JobOption) -> Parameter:
    # Where the type allows None, None stands for the default.
    allows_none = type(None) in getattr(option.python_type, "__args__", ())
    default = None if allows_none else option.default
    return Parameter(option.keyword, Parameter.KEYWORD_ONLY, default=default, annotation=option.python_type)
