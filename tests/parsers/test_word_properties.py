"""Whatever a word holds, its parser gives a value or a clear error, and what a writer makes reads back."""

import math
from contextlib import suppress

import pytest
from hypothesis import given
from hypothesis import strategies as st

from refab_common.bus.wire import Numbering, Span, unpack
from refab_common.contracts.cluster import NodeConfig
from refab_common.contracts.events import JobStarted
from refab_common.contracts.jobs import JobSpec, job_id, parse_job_id
from refab_common.contracts.matching import Selector, Toleration
from refab_common.contracts.output import Piece, Shipment
from refab_common.errors import BadInput
from refab_common.indexes import MAX_INDEX, Indexes
from refab_common.storage.outbox import Packet
from refab_common.subjects import SPAN_HEADER
from refab_common.units import TIB, format_duration, format_size, parse_duration, parse_size
from refab_common.validation import checked, parse_functions
from refab_jobfiles.condor import expressions
from refab_jobfiles.condor.quoting import split_arguments, split_environment
from refab_jobfiles.condor.requirements import selectors_of
from support.input_files.mutations import AWKWARD, mutated


def array(text):
    return checked(JobSpec, command=["x"], folder="/", array=text).array


@pytest.mark.parametrize(
    ("parse", "write", "valid"),
    [
        (parse_size, lambda size: f"{size}b" if size < 2**53 else None, ["1.5 GiB", "512"]),
        (parse_duration, float, ["1h 30m 5ms", "2-01:30:00", "0.5"]),
        (parse_job_id, lambda id: job_id(*id), ["42.7"]),
        (Indexes.parse, str, ["1,3,10-20:2, 5 - 9"]),
        (array, str, ["1,3-9:2%4"]),
        (Selector.parse, str, ["zone != a,b", "glibc>=2.28", "!spot"]),
        (Toleration.parse, lambda _: None, ["gpu=old:10m"]),
        (lambda text: checked(NodeConfig, name="n", taints=text).taints[0], str, ["gpu=old:no-execute"]),
        (lambda text: parse_functions([text]), lambda _: None, ["gzip : 2"]),
        (split_arguments, lambda _: None, ["\"a 'b ''c' \"\"d\"", 'a \\"b']),
        (split_environment, lambda _: None, ["\"A=b C='d e'\"", "A=b; C=d"]),
    ],
    ids=lambda value: value[0] if isinstance(value, list) else "",
)
@given(data=st.data())
def test_a_word_is_refused_or_reads_back(parse, write, valid, data):
    try:
        value = parse(data.draw(mutated(valid)))
    except BadInput:
        return
    assert (written := write(value)) is None or parse(written) == value


@given(st.integers(0, 10_000 * TIB), st.floats(0, 10**9))
def test_sizes_and_durations_read_back_to_the_digits_shown(size, seconds):
    assert math.isclose(parse_size(format_size(size)), size, rel_tol=0.05)
    assert abs(parse_duration(format_duration(seconds)) - seconds) <= (0.5 if seconds >= 1 else 0.00051)


@given(st.lists(st.tuples(st.integers(0, MAX_INDEX), st.integers(0, MAX_INDEX)).map(sorted).map(tuple), min_size=1))
def test_indexes_read_back(ranges):
    assert Indexes.parse(str(Indexes.of(ranges))) == Indexes.of(ranges)


def compounds(inner):
    signs = st.sampled_from(["+", "-", "*", "/", "%", "<", "==", "=?=", "isnt", "&&", "||", "?:"])
    functions = st.sampled_from(["int", "real", "string", "floor", "round", "pow", "strcat", "max", "ifThenElse"])
    listed = st.lists(inner, max_size=3).map(", ".join)
    return st.one_of(
        st.builds("({} {} {})".format, inner, signs, inner),
        st.builds("{}({})".format, functions, listed),
        st.builds("{{{}}}".format, listed),
        st.builds("{}{}".format, st.sampled_from("!-"), inner),
    )


ATOMS = ["0", "2", "99999999999", "9" * 19, "1.5", "1e308", '"a"', '"9"', "true", "undefined", "Arch", "TARGET.Memory"]


@given(st.recursive(st.sampled_from(ATOMS), compounds, max_leaves=8))
def test_an_expression_has_a_value_and_reads_back(text):
    term = expressions.parse(text)

    assert expressions.parse(str(term)) == term
    assert len(repr(expressions.evaluate(text))) < 2000
    assert all(str(Selector.parse(selector)) == selector for selector in selectors_of(text)[0])


@given(mutated(['a > 1 ? max({1, 2.5e3}) : !b && Arch == "x\\"y"']))
def test_a_damaged_expression_is_refused_or_has_a_value(text):
    with suppress(BadInput):
        assert isinstance(expressions.evaluate(text), bool | int | float | str | list | None)
        selectors_of(text)


@given(st.lists(st.integers(1, 10**15), min_size=4, max_size=4).map(sorted), mutated(["scheduler/ab12 5 9 0 4"]))
def test_a_span_reads_back_and_a_damaged_one_is_none_or_whole(numbers, text):
    confirmed, previous, first, last = numbers
    headers = Packet("subject", first, last, previous, b"").headers("worker:n.1/ab", confirmed)
    assert Span.read(headers) == ("worker:n.1/ab", first, last, previous, confirmed)

    span = Span.read({SPAN_HEADER: text})
    assert span is None or Span.read({SPAN_HEADER: " ".join(map(str, span))}) == span


@given(st.lists(st.tuples(st.text() | st.sampled_from(AWKWARD), st.integers(0, 2**62)), min_size=1, max_size=4))
def test_events_read_back_from_their_packets(starts):
    events = [JobStarted(job=job, ticket=ticket, attempt=1, node="n", at=1.5) for job, ticket in starts]

    packets = Numbering("worker:n/ab").pack(0, [(event, "cause/1") for event in events])

    assert [one.data for packet in packets for one in unpack(JobStarted.type, packet.data)] == events


@given(st.lists(st.binary(), max_size=4), st.text())
def test_a_shipment_of_output_reads_back(contents, subject):
    pieces = [Piece(job="1", attempt=1, stream="stdout", offset=0, size=len(data)) for data in contents]
    shipment = Shipment(pieces=pieces, confirm_to=subject)

    assert Shipment.unpack(shipment.pack(contents)) == (shipment, contents)
