"""Writes generated text into the repository. Every other script in this folder uses it, and `make docs` runs them all.

A page marks the place of a table with two comment lines, `<!-- begin NAME -->` and `<!-- end NAME -->`.
With `--check`, a script changes nothing, and exits with 1 if its file is out of date.
"""

import sys
from collections.abc import Iterable, Sequence
from pathlib import Path

ROOT = Path(__file__).parents[2]


def markdown_table(columns: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [columns, ["---"] * len(columns), *([cell.replace("|", "\\|") for cell in row] for row in rows)]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def rewrite_section(page: str, name: str, text: str) -> None:
    """Replaces what stands between the two markers of that name. `page` is relative to the repository's root."""
    begin, end = f"<!-- begin {name} -->", f"<!-- end {name} -->"
    before, _, rest = (ROOT / page).read_text().partition(begin)
    _, has_markers, after = rest.partition(end)
    if not has_markers:
        sys.exit(f"{page} needs the lines {begin} and {end}")
    notice = "<!-- `make docs` generates this part. Edit the code, not this text. -->"
    rewrite_file(page, f"{before}{begin}\n{notice}\n\n{text.strip()}\n\n{end}{after}")


def rewrite_file(path: str, text: str) -> None:
    if "--check" not in sys.argv:
        (ROOT / path).write_text(text)
    elif (ROOT / path).read_text() != text:
        sys.exit(f"{path} is out of date; run `make docs`")
