"""Splits the values of `arguments` and `environment`. HTCondor has an old syntax, and a new one in double quotes."""

import re

from refab_common.errors import BadInput


def split_arguments(text: str) -> list[str]:
    if text.startswith('"'):
        return _quoted(text)
    if re.search(r'(?<!\\)"', text):
        advice = "or put the whole in double quotes, and words in single"
        raise BadInput(f'a double quote must be written \\" here; {advice}')
    return text.replace('\\"', '"').split()


def split_environment(text: str) -> dict[str, str]:
    settings = _quoted(text) if text.startswith('"') else [part.lstrip() for part in text.split(";") if part.strip()]
    for setting in settings:
        if "=" not in setting[1:]:
            raise BadInput(f"{setting!r} does not set a variable; write NAME=VALUE")
    return dict(setting.split("=", 1) for setting in settings)


def _quoted(text: str) -> list[str]:
    """Splits the new syntax, in which single quotes group words and a doubled quote stands for itself."""
    if not re.fullmatch(r'"(?:[^"]|"")*"', text):
        raise BadInput("it starts with a double quote, so it must end with one, and any between must be doubled")
    inner = text[1:-1].replace('""', '"')
    if inner.count("'") % 2:
        raise BadInput("a single quote is never closed; to mean one, double it inside single quotes")
    words = re.findall(r"(?:[^\s']|'[^']*')+", inner)
    return [re.sub(r"'((?:[^']|'')*)'", lambda quoted: quoted[1].replace("''", "'"), word) for word in words]
