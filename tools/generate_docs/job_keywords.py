"""Generates the stub from which editors and type checkers learn the keywords of `Client.submit`."""

import re
from inspect import formatannotation

from pages import rewrite_file

from refab_common.submission.job_option_table import options_in

HEAD = """\
# `make docs` generates this file from the options of JobSpec. Do not edit it.

from collections.abc import Iterable, Mapping
from datetime import datetime, timedelta
from os import PathLike
from typing import Literal, TypedDict

from refab_common.contracts.jobs import Terminal
from refab_common.job_options.value_types import HasId

class JobKeywords(TypedDict, total=False):
"""


def stub() -> str:
    text = HEAD
    for option in options_in("python"):
        if option.field:  # `Client.submit` names the other options itself.
            without_modules = re.sub(r"(\w+\.)+", "", formatannotation(option.python_type))
            annotation = without_modules.replace("'", '"')
            condition = "If false: " if option.default is True else ""
            text += f'    {option.keyword}: {annotation}\n    """{condition}{option.declared.help}"""\n'
    return text


if __name__ == "__main__":
    rewrite_file("libs/client/refab/job_keywords.pyi", stub())
