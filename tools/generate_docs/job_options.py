"""Generates the table in docs/reference/job-options.md from the declarations of the job options."""

from pages import markdown_table, rewrite_section

from refab_common.submission.job_option_table import JOB_OPTIONS, JobOption


def table() -> str:
    return markdown_table(["Flag", "Python keyword", "YAML key", "Default", "Meaning"], map(_row, JOB_OPTIONS.values()))


def _row(option: JobOption) -> list[str]:
    declared = option.declared
    flag, keyword, key = option.flag, option.keyword, option.keyword
    if option.metavar:
        flag += f" {option.metavar}"
    if isinstance(option.default, bool):  # The help describes the value that is not the default.
        keyword += f"={not option.default}"
        key += f": {not option.default}".lower()
    meaning = declared.help
    if declared.value.flag_type == list[str]:
        meaning += " It can be repeated."
    if "node" in declared.not_in and "yaml" not in declared.not_in:
        meaning += " A workflow's node does not take it."
    spellings = [
        declared.own_flag if "command" in declared.not_in else flag,
        None if "python" in declared.not_in else keyword,
        None if "yaml" in declared.not_in else key,
    ]
    return [*(f"`{spelling}`" if spelling else "" for spelling in spellings), option.default_text or "", meaning]


if __name__ == "__main__":
    rewrite_section("docs/reference/job-options.md", "job options", table())
