"""Parses a command line as Slurm's commands do, which is by the rules of GNU `getopt_long`.

Python's own `getopt` has no options with an optional value, and `argparse` is slow to import and has other rules.
"""

import os
from typing import NamedTuple

from refab_common.errors import BadInput

SLURM_VERSION = "22.05.8"
"""The release of Slurm whose behaviour the commands follow. Programs such as `mpirun` read it from `--version`."""


class BadUsage(BadInput):
    """The command line cannot be parsed."""


class Finished(Exception):
    """The command was asked only for its help or its version. The argument is the text to print."""


class _Option(NamedTuple):
    name: str
    needs_value: bool
    may_have_value: bool


class CommandLine(NamedTuple):
    options: dict[str, str]
    """The last value of each option that was given, by its long name. An option without a value has ""."""
    words: list[str]
    """The arguments that are not options."""
    in_order: list[tuple[str, str]]
    """Every option as it was given, for those that may be repeated."""

    def items_of(self, name: str) -> list[str]:
        """Returns the items of an option that takes a list with commas, from each time that it was given."""
        return [item for option, value in self.in_order if option == name for item in value.split(",") if item]

    def with_defaults_from(self, variables: dict[str, str]) -> "CommandLine":
        """Adds the options that were not given but are set in the environment. `variables` maps names to options."""
        defaults = [
            (option, os.environ[name])
            for name, option in variables.items()
            if os.environ.get(name) and option not in self.options
        ]
        return CommandLine(dict(defaults) | self.options, self.words, defaults + self.in_order)


class OptionParser:
    """The options of one command. Every command also has `--help`, `--usage` and `--version`.

    `table` lists the options, separated by spaces. `A|account=` has a short and a long name and needs a value.
    `j|jobs=?` may have a value, which must then be attached, as in `-j42` or `--jobs=42`. `me` takes no value.
    Of several long names, as in `u|user|users=`, the first is the one under which the option is returned.
    """

    def __init__(self, table: str, help_text: str) -> None:
        self._help_text = help_text
        self._short: dict[str, _Option] = {}
        self._long: dict[str, _Option] = {}
        for entry in ("help", "usage", "V|version", *table.split()):
            spellings, has_value, is_optional = entry.partition("=")
            names = spellings.split("|")
            long_names = [name for name in names if len(name) > 1]
            option = _Option(long_names[0], bool(has_value and not is_optional), bool(has_value))
            for name in names:
                (self._long if len(name) > 1 else self._short)[name] = option

    def parse(self, arguments: list[str], stop_at_first_word: bool = False) -> CommandLine:
        """With `stop_at_first_word`, everything from the first argument that is not an option is left as it is."""
        remaining = list(arguments)
        found: list[tuple[str, str]] = []
        words = []
        while remaining:
            argument = remaining.pop(0)
            if argument == "--":
                break
            if argument.startswith("--"):
                found.append(self._long_option(argument, remaining))
            elif argument.startswith("-") and argument != "-":
                found += self._short_options(argument[1:], remaining)
            else:
                words.append(argument)
                if stop_at_first_word:
                    break
        options = dict(found)
        if "help" in options or "usage" in options:
            raise Finished(self._help_text.strip("\n"))
        if "version" in options:
            raise Finished(f"slurm {SLURM_VERSION}")
        return CommandLine(options, words + remaining, found)

    def _long_option(self, argument: str, remaining: list[str]) -> tuple[str, str]:
        written, has_value, value = argument[2:].partition("=")
        candidates = {option for name, option in self._long.items() if name.startswith(written)}
        if written in self._long:
            candidates = {self._long[written]}
        if not candidates:
            raise BadUsage(f"unrecognized option '{argument}'")
        if len(candidates) > 1:
            names = " ".join(sorted(f"'--{option.name}'" for option in candidates))
            raise BadUsage(f"option '{argument}' is ambiguous; possibilities: {names}")
        (option,) = candidates
        if has_value and not option.may_have_value:
            raise BadUsage(f"option '--{option.name}' doesn't allow an argument")
        if option.needs_value and not has_value:
            if not remaining:
                raise BadUsage(f"option '--{option.name}' requires an argument")
            value = remaining.pop(0)
        return option.name, value

    def _short_options(self, letters: str, remaining: list[str]) -> list[tuple[str, str]]:
        """Reads a group such as `-hu root`. The first option that can have a value takes the rest of the group."""
        found = []
        for position, letter in enumerate(letters):
            if not (option := self._short.get(letter)):
                raise BadUsage(f"invalid option -- '{letter}'")
            if not option.may_have_value:
                found.append((option.name, ""))
                continue
            value = letters[position + 1 :]
            if option.needs_value and not value:
                if not remaining:
                    raise BadUsage(f"option requires an argument -- '{letter}'")
                value = remaining.pop(0)
            return [*found, (option.name, value)]
        return found
