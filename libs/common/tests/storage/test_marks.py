"""The rules by which a database's mark is compared with those of its witnesses."""

import time

import pytest

from refab_common.storage import marks
from refab_common.storage.marks import Mark, StoreState

KNOWN = Mark(restored_at=100, incarnation="a", number=5, last_step=9)


@pytest.mark.parametrize(
    ("present", "fault"),
    [
        (KNOWN, None),
        (Mark(restored_at=100, incarnation="a", number=6, last_step=10), None),
        (Mark(restored_at=200), None),
        (Mark(restored_at=200, incarnation="b", number=1), None),
        (Mark(), "is missing or empty"),
        (Mark(incarnation="b"), "is missing or empty"),
        (Mark(restored_at=100, incarnation="a", number=4, last_step=8), "is an old copy"),
        (Mark(restored_at=100, incarnation="a", number=5, last_step=8), "is an old copy"),
        (Mark(restored_at=100), "is an old copy"),
        (Mark(incarnation="b", number=500), "is an old copy"),
        (Mark(restored_at=100, incarnation="b", number=500), "is not the one that this cluster has used"),
    ],
)
def test_only_a_database_that_is_as_new_as_the_witness_or_restored_since_passes(present, fault):
    assert present.fault_against(KNOWN) == fault


def test_a_restore_voids_marks_from_a_clock_that_was_ahead():
    ahead = Mark(restored_at=time.time() + 86400, incarnation="a", number=5)
    assert Mark(restored_at=marks.time_after({"scheduler": ahead})).fault_against(ahead) is None


def test_a_restore_by_an_earlier_release_is_told_from_a_copy_that_was_taken_before_the_upgrade(tmp_path):
    def passes(incarnation, seconds_from_now=-60):
        mark = Mark(incarnation=incarnation, number=1)
        state = StoreState("scheduler", mark, last_used_at=time.time() + seconds_from_now)
        return state.is_from_earlier_release(tmp_path, {"the bus": {"scheduler": KNOWN}}, has_content=True)

    assert (passes("restored"), passes(KNOWN.incarnation)) == (True, False)
    marks.write_marks_files("scheduler", tmp_path, {"scheduler": KNOWN})
    assert not passes("restored")
    assert (passes("restored", seconds_from_now=60), passes(KNOWN.incarnation, seconds_from_now=60)) == (True, False)


def test_a_file_that_a_power_cut_has_emptied_is_no_witness(tmp_path):
    marks.write_marks_files("scheduler", tmp_path, {"scheduler": KNOWN})
    (tmp_path / "scheduler/marks.json").write_bytes(b"")
    assert marks.read_marks_files(tmp_path) == {str(tmp_path / "marks/scheduler.json"): {"scheduler": KNOWN}}
