"""Generates the table from which `refab submit` and `refab run` build their flags without importing pydantic."""

import json

from pages import rewrite_file

from refab_common.job_options import value_types
from refab_common.job_options.flags import JobFlag
from refab_common.submission.job_option_table import JobOption, options_in


def flag_of(option: JobOption) -> JobFlag:
    value_type = option.declared.value
    names = [name for name, value in vars(value_types).items() if value is value_type]
    if not names:
        raise SystemExit(f"the option {option.keyword} needs a value type that has a name in value_types.py")
    help = option.declared.help
    if value_type.flag_type == list[str]:
        help += " Repeatable."
    if option.default_text:
        help += f"  [default: {option.default_text}]"
    return JobFlag(option.keyword, option.field, option.flag, option.metavar, names[0], help)


if __name__ == "__main__":
    rows = ",\n".join(f"  {json.dumps(flag_of(option)._asdict())}" for option in options_in("command"))
    rewrite_file("libs/common/refab_common/job_options/flags.json", f"[\n{rows}\n]\n")
