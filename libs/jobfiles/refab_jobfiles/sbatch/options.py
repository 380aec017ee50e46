"""Collects the options in a script's `#SBATCH` lines, spelt in any way that Slurm accepts."""

import re
import shlex
from collections.abc import Callable, Mapping
from difflib import get_close_matches
from pathlib import Path
from typing import TypeVar

from refab_common.errors import BadInput
from refab_jobfiles.context import Problems, SourceLine

Value = TypeVar("Value")

DIRECTIVE = re.compile(r"^[ \t]*#SBATCH(?=[\s-]|$)", re.IGNORECASE | re.MULTILINE)
"""This also finds lines that are indented or in lower case. Those are comments to Slurm, and draw a warning."""

_SHORT = dict(
    pair.split("=")
    for pair in """
    a=array A=account b=begin B=extra-node-info c=cpus-per-task C=constraint d=dependency D=chdir e=error F=nodefile
    G=gpus H=hold i=input J=job-name k=no-kill L=licenses m=distribution M=clusters n=ntasks N=nodes o=output
    O=overcommit p=partition q=qos Q=quiet s=oversubscribe S=core-spec t=time v=verbose w=nodelist W=wait x=exclude
    """.split()  # noqa: SIM905
)
_FLAGS = """
    hold requeue no-requeue nice exclusive no-kill overcommit oversubscribe contiguous quiet verbose wait parsable
    get-user-env spread-job test-only use-min-nodes reboot propagate ignore-pbs stepmgr oom-kill-step
    resv-ports consolidate-segments spread-segments
""".split()  # noqa: SIM905
_WITH_VALUE = """
    mem mem-per-cpu mem-per-gpu gres gpus-per-node gpus-per-task cpus-per-gpu ntasks-per-node export open-mode mail-type
    mail-user comment reservation signal tmp time-min deadline hint threads-per-core cores-per-socket sockets-per-node
    ntasks-per-core ntasks-per-socket ntasks-per-gpu gpu-bind gpu-freq gres-flags mem-bind cpu-freq switches wckey
    kill-on-invalid-dep priority prefer profile network mincpus wait-all-nodes container wrap tres-per-task
    acctg-freq batch bb bbf cluster-constraint container-id delay-boot export-file extra gid gpus-per-socket mcs-label
    power segment thread-spec tres-bind uid
""".split()  # noqa: SIM905
_KNOWN = sorted({*_SHORT.values(), *_FLAGS, *_WITH_VALUE})
_OLD_NAMES = {"workdir": "chdir", "tasks-per-node": "ntasks-per-node", "tasks": "ntasks"}
"""Names from older versions of Slurm, each with today's name."""
_MAY_HAVE_VALUE = ("nice", "exclusive", "no-kill", "get-user-env", "propagate", "oom-kill-step", "resv-ports")
_ALTERNATIVES = ({"mem", "mem-per-cpu", "mem-per-gpu"}, {"requeue", "no-requeue"}, {"nodelist", "nodefile"})
"""An option on the command line also replaces those of its group that the script gives."""
_DECIDE_THE_WORK = """
    array begin chdir dependency exclusive export gpus gpus-per-node gpus-per-task gres hold input nodes ntasks
    ntasks-per-gpu ntasks-per-node signal tres-per-task
""".split()  # noqa: SIM905
"""Without one of these options, a job could succeed after doing other work than its author meant."""
_DASHES = "-\u2010\u2011\u2012\u2013\u2014\u2212"
"""The hyphen, and the dashes that word processors and web pages put in its place."""


def option_table() -> str:
    """Returns all the options, in the form that the `sbatch` command's parser takes."""
    entries = []
    for option in _KNOWN:
        others = [other for other, name in (_SHORT | _OLD_NAMES).items() if name == option]
        value = "=?" if option in _MAY_HAVE_VALUE else "" if option in _FLAGS else "="
        entries.append("|".join([option, *others]) + value)
    return " ".join(entries)


class SbatchOptions:
    """A script's options by their long names. It notes which were asked for, so that the rest draw a warning."""

    def __init__(self, problems: Problems) -> None:
        self._problems = problems
        self.given: dict[str, tuple[str, SourceLine]] = {}
        self._used: set[str] = set()

    def place(self, option: str) -> SourceLine:
        return self.given[option][1]

    def override(self, options: Mapping[str, str], place: SourceLine) -> None:
        """Replaces the script's options with those that `sbatch` was given on its command line or in variables."""
        for group in _ALTERNATIVES:
            if not group.isdisjoint(options):
                self.given = {option: given for option, given in self.given.items() if option not in group}
        self.given |= {option: (value, place) for option, value in options.items()}

    def get(self, option: str, convert: Callable[[str], Value]) -> Value | None:
        """Returns the option's converted value, or None if it was not given. An error names the option's line."""
        self._used.add(option)
        try:
            return convert(self.given[option][0]) if option in self.given else None
        except BadInput as error:
            raise self.place(option).error(f"--{option}: {error}") from None

    def warn(self, option: str, message: str) -> None:
        self._problems.warn(self.place(option), f"--{option}: {message}")

    def unused(self) -> list[str]:
        return [option for option in self.given if option not in self._used]

    def warn_of_unused(self) -> None:
        for option in self.unused():
            self._problems.warn(self.place(option), f"--{option} has no meaning here, and is ignored")


def read_options(path: Path, text: str, problems: Problems, is_strict: bool = False) -> SbatchOptions:
    """Returns the script's options. If the caller `is_strict`, any unknown one is an error, as for Slurm's `sbatch`."""
    options = SbatchOptions(problems)
    has_seen_command = False
    for number, line in enumerate(text.split("\n"), 1):
        place = SourceLine(path, number)
        line = line.replace("\xa0", " ")
        directive = DIRECTIVE.match(line)
        if directive and has_seen_command:
            problems.warn(place, f"{line.strip()} comes after the first command, and is ignored, as Slurm does")
        elif directive and not line.startswith("#SBATCH"):
            fault = "is indented" if line[0] != "#" else "is not in capitals"
            problems.warn(place, f"{line.strip()} {fault}, so it is a comment, as in Slurm")
        elif directive:
            try:
                words = shlex.split(line[directive.end() :].rstrip("\\"), comments=True)
            except ValueError:
                raise place.error("a quote is never closed") from None
            if {"hetjob", "packjob"} & set(words):
                raise place.error("a job of several unlike parts is not supported; submit each by itself")
            while words:
                _consume_option(words, place, options, problems, is_strict)
        elif near := re.match(r"#(\s*S[ABTCH]{3,6}|PBS|BSUB)\s+-\S+", line):
            problems.warn(place, f"{near[0]} is not an #SBATCH line, and is ignored")
        has_seen_command = has_seen_command or line.strip()[:1] not in ("", "#")
    return options


def _consume_option(
    words: list[str], place: SourceLine, options: SbatchOptions, problems: Problems, is_strict: bool
) -> None:
    """Removes one option and its value from the front of `words`, and records it."""
    word = words.pop(0)
    if word.startswith("--"):
        written, has_value, value = word[2:].partition("=")
        name = _OLD_NAMES.get(written.lower(), written.lower())
        longer = [known for known in _KNOWN if known.startswith(name)]  # Slurm takes any clear abbreviation.
        option = name if name in _KNOWN else longer[0] if len(longer) == 1 else None
    else:
        has_value = word[2:]
        value = word[2:].removeprefix("=")
        # With one dash, `-mem=4G` would be `-m` with the value `em=4G`.
        lacks_a_dash = word[1:].partition("=")[0] in _KNOWN
        option = _SHORT.get(word[1:2]) if word.startswith("-") and not lacks_a_dash else None
    value_is_next_word = not has_value and option not in _FLAGS and bool(words)
    if option is None:
        _report_unknown(word, place, problems, is_strict)
        if value_is_next_word and not _looks_like_an_option(words[0]):
            del words[0]
    elif value_is_next_word:
        options.given[option] = (words.pop(0), place)
    elif option in _FLAGS or value or (has_value and (not words or words[0].startswith("-"))):
        options.given[option] = (value, place)
    else:
        raise place.error(f"--{option} needs a value")


def _report_unknown(word: str, place: SourceLine, problems: Problems, is_strict: bool) -> None:
    written = word.partition("=")[0]
    meant = _closest_option(written.lstrip(_DASHES)) if _looks_like_an_option(word) else None
    hint = f"; did you mean --{meant}?" if meant else ""
    if is_strict:
        raise place.error(f"{written} is not a known option{hint}")
    if meant in _DECIDE_THE_WORK:
        problems.missing[f"{place}: {written} is not a known option{hint}"] = None  # Only a dry run goes on.
    else:
        problems.warn(place, f"{written} is not a known option, and is ignored{hint}")


def _looks_like_an_option(word: str) -> bool:
    """Other words are values, or belong to a comment that lacks its `#`."""
    return word.startswith(tuple(_DASHES)) or "=" in word


def _closest_option(name: str) -> str | None:
    if len(name) < 2:
        return _SHORT.get(name)
    name = _OLD_NAMES.get(name.lower(), name.lower())
    longer = [known for known in _KNOWN if known.startswith(name)]
    return min(longer, key=len) if longer else next(iter(get_close_matches(name, _KNOWN, cutoff=0.75)), None)
