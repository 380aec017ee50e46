"""The parser follows `getopt_long`."""

import pytest

from refab_slurm.options import BadUsage, Finished, OptionParser

PARSER = OptionParser("h|noheader u|user|users= j|jobs=? me name= nodes=", "Usage: test")


@pytest.mark.parametrize(
    ("line", "options", "words"),
    [
        ("--user=ann", {"user": "ann"}, []),
        ("--users ann", {"user": "ann"}, []),
        ("--use ann x", {"user": "ann"}, ["x"]),
        ("x -huann", {"noheader": "", "user": "ann"}, ["x"]),
        ("-hu -h", {"noheader": "", "user": "-h"}, []),
        ("--job 4", {"jobs": ""}, ["4"]),
        ("-j4 -- --me", {"jobs": "4"}, ["--me"]),
    ],
)
def test_options_are_read_in_every_spelling(line, options, words):
    assert PARSER.parse(line.split())[:2] == (options, words)


def test_a_program_keeps_its_own_options():
    assert PARSER.parse(["--me", "train", "--me", "--"], stop_at_first_word=True).words == ["train", "--me", "--"]


def test_a_repeated_option_gives_all_of_its_items():
    assert PARSER.parse(["-ua,b", "-uc"]).items_of("user") == ["a", "b", "c"]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("--colour", "unrecognized option '--colour'"),
        ("-x", "invalid option -- 'x'"),
        ("--n", "ambiguous; possibilities: '--name' '--nodes' '--noheader'"),
        ("--me=1", "doesn't allow an argument"),
        ("--user", "requires an argument"),
        ("-u", "requires an argument"),
    ],
)
def test_a_bad_option_is_named(line, message):
    with pytest.raises(BadUsage, match=message):
        PARSER.parse([line])


def test_the_version_begins_as_slurms_does():
    with pytest.raises(Finished, match=r"^slurm \d+\.\d+"):
        PARSER.parse(["-V"])
