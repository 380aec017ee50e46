"""Strategies that damage a valid file a little, so that a reader gets deep into it before anything is amiss."""

import json
import re

from hypothesis import strategies as st

AWKWARD = [
    *("", " ", "\t", "\n", "\\", '"', "'", "#", ",", ":", "=", "-", ".", "..", "/", "~", "~x", "%", "*", "?", "+", "!"),
    *("(", ")", "[", "]", "{", "}", "{}", "[]", "[[]]", "{a: b}", "[a, 1]", "{index}", "{0}", "$", "\xa0", "\u2028"),
    *("0", "-1", "1", "00", "0.0001", "1e3", "1e999", "nan", "inf", "2147483648", "9" * 20, "9" * 400, "9" * 5000),
    *("\u0663", "\u00b2", "\u0130", "\U0001f600", "\ufdd0", "\x1f", "x" * 300, "x" * 5000, "true", "null", "auto"),
]
"""None is `|`, which would make an HTCondor file run a command."""

_TOKEN = re.compile(r"[\w.]+|\s|.", re.DOTALL)


@st.composite
def mutated(draw, samples, words=()):
    """One of the samples, with a few of its words or lines replaced, added, moved or removed."""
    lines = [_TOKEN.findall(line) for line in draw(st.sampled_from(samples)).splitlines(keepends=True)]
    own = sorted({token for sample in samples for token in _TOKEN.findall(sample)})
    word = st.sampled_from(AWKWARD) | st.sampled_from([*words, *own]) | st.sampled_from(list(words) or AWKWARD)
    chance = draw(st.randoms(use_true_random=True))  # Hypothesis's own numbers favour a file's first lines.
    for action in draw(st.lists(st.sampled_from("wwwvvvidcx"), min_size=1, max_size=3)):
        line = chance.choice(lines)
        at = chance.randrange(len(line) + 1)
        signs = [at for at, token in enumerate(line) if token in ":="]
        if action == "w" and (named := [at for at, token in enumerate(line) if token[:1].isalnum()]):
            line[chance.choice(named)] = draw(word)
        elif action == "v" and signs:
            line[chance.choice(signs) + 1 :] = [" ", draw(word), "\n"]
        elif action == "d":
            del line[at : at + 1]
        elif action == "c":
            lines.insert(chance.randrange(len(lines)), list(line))
        elif action == "x":
            line.clear()
        else:
            line.insert(at, draw(word))
    return "".join(token for line in lines for token in line)


json_values = st.recursive(
    st.none() | st.booleans() | st.floats() | st.integers() | st.sampled_from([*AWKWARD, "\0", "\ud800", 10**400]),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from(AWKWARD), inner, max_size=2),
    max_leaves=3,
)


@st.composite
def with_other_values(draw, records):
    """JSON records, of which a few values, at any depth, are replaced or removed."""
    records, chance = json.loads(json.dumps(records)), draw(st.randoms(use_true_random=True))
    for _ in range(draw(st.integers(1, 2))):
        places = list(_places(chance.choice(records)))
        holder, key = chance.choice(places)
        if chance.random() < 0.1:
            del holder[key]
        else:
            holder[key] = draw(json_values)
    return records


def _places(holder):
    for key in list(holder) if isinstance(holder, dict) else range(len(holder)) if isinstance(holder, list) else ():
        yield holder, key
        yield from _places(holder[key])


@st.composite
def damaged(draw, samples):
    """One of the binary samples, with some bytes overwritten, and perhaps cut short."""
    data, chance = bytearray(draw(st.sampled_from(samples))), draw(st.randoms(use_true_random=True))
    patch = st.binary(min_size=1, max_size=8) | st.sampled_from([b"\0" * 8, b"\xff" * 8, b"\xff\xff\xff\x7f", b"\1"])
    filled = [at for at, byte in enumerate(data) if byte]
    for new in draw(st.lists(patch, min_size=1, max_size=3)):
        at = chance.choice(filled)
        data[at : at + len(new)] = new
    return bytes(data[: chance.randrange(len(data))] if chance.random() < 0.1 else data)
