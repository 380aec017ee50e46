import pytest
from hypothesis import given
from hypothesis import strategies as st

from refab_common.errors import BadInput
from refab_common.indexes import MAX_INDEX, Indexes, Positions

sets = st.sets(st.integers(0, 30))


def indexes(members: set[int]) -> Indexes:
    return Indexes.of((member, member) for member in members)


@given(st.lists(st.tuples(st.integers(0, 40), st.integers(0, 8))))
def test_overlapping_ranges_behave_as_the_set_that_they_cover(spans: list[tuple[int, int]]) -> None:
    members = {first + step for first, extra in spans for step in range(extra + 1)}
    merged = Indexes.of((first, first + extra) for first, extra in spans)
    assert merged == indexes(members)
    assert (list(merged), len(merged), bool(merged)) == (sorted(members), len(members), bool(members))
    assert {index for index in range(-1, 50) if index in merged} == members


@given(sets, sets)
def test_operators_agree_with_sets(left: set[int], right: set[int]) -> None:
    assert indexes(left) | indexes(right) == indexes(left | right)
    assert indexes(left) - indexes(right) == indexes(left - right)
    assert indexes(left) & indexes(right) == indexes(left & right)


@given(sets, st.integers(0, 35))
def test_take_splits_off_the_lowest(members: set[int], count: int) -> None:
    lowest = set(sorted(members)[:count])
    assert indexes(members).take(count) == (indexes(lowest), indexes(members - lowest))


@given(sets)
def test_positions_agree_with_a_sorted_list(members: set[int]) -> None:
    positions = Positions(indexes(members))
    assert [positions.index_at(position) for position in range(len(members))] == sorted(members)
    for index in range(33):
        assert positions.position_of(index) == sum(member < index for member in members)


@given(sets.filter(bool))
def test_text_reads_back(members: set[int]) -> None:
    assert Indexes.parse(str(indexes(members))) == indexes(members)


@pytest.mark.parametrize(
    ("text", "normal"), [("7", "7"), ("3, 1,2 , 10 - 20", "1-3,10-20"), ("0-11:5", "0,5,10"), ("1-4:1", "1-4")]
)
def test_parse(text: str, normal: str) -> None:
    assert str(Indexes.parse(text)) == normal


@pytest.mark.parametrize("text", ["", "1,", "-1", "a", "5-1", "1-9:0", f"{MAX_INDEX + 1}", "0-1000000:2"])
def test_what_is_not_an_array_range(text: str) -> None:
    with pytest.raises(BadInput, match="array"):
        Indexes.parse(text)


def test_a_huge_array_is_never_expanded() -> None:
    rest = Indexes.parse(f"0-{MAX_INDEX}") - Indexes.one(5)
    assert (len(rest), str(rest.take(7)[0])) == (MAX_INDEX, "0-4,6-7")
