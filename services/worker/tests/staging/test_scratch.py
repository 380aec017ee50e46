import os

import pytest

from refab_common.errors import BadInput
from refab_common.system.listings import PathPlaceholders
from refab_common.system.unix_users import acting_as, choose_user
from refab_worker.staging.attempt_directory import AttemptDirectory
from refab_worker.staging.scratch import Scratch, StagingState
from support.unix_users import give, needs_root, open_folder

pytestmark = needs_root


@pytest.fixture
def folder():
    with open_folder() as made:
        yield made


def staged_for_nobody(scratch, ticket=1):
    user, where = (
        choose_user("nobody", allow_root=False),
        scratch.folder_for_other_user(scratch.folder_for_own_user("runner", ticket)),
    )
    AttemptDirectory(where).make(user)
    scratch.write_state(
        state := StagingState(
            runner="runner", ticket=ticket, which=PathPlaceholders(), program="", folder=where, user=user
        )
    )
    return state


@pytest.mark.parametrize("is_given", [False, True])
def test_a_later_worker_finds_what_is_wanted_and_what_is_left_over(folder, is_given):
    scratch = Scratch(folder if is_given else None, folder / "root", "n1")
    wanted, left = staged_for_nobody(scratch, 1), staged_for_nobody(scratch, 2)
    assert scratch.read_state("runner", 1) == wanted
    with acting_as(wanted.user), pytest.raises(PermissionError):
        scratch.read_state("runner", 1)
    for path in scratch.leftovers([wanted]):
        AttemptDirectory(path).remove()
    assert (wanted.folder.exists(), left.folder.exists()) == (True, False)
    scratch.remove(wanted)
    assert not scratch.leftovers([])


def test_a_very_deep_sandbox_is_removed(folder):
    state = staged_for_nobody(scratch := Scratch(folder, folder / "root", "n1"))
    with acting_as(state.user):
        path = state.folder
        for _ in range(1100):
            os.mkdir(path := f"{path}/a")
    scratch.remove(state)
    assert not state.folder.exists()


def test_a_scratch_folder_that_is_out_of_reach_or_anothers_is_explained(folder):
    with pytest.raises(BadInput, match="REFAB_SCRATCH_DIR"):
        staged_for_nobody(Scratch(folder / "root", folder / "root", "n1"))
    (folder / "refab-n1").mkdir()
    give(folder / "refab-n1", "daemon", 0o777)
    with pytest.raises(BadInput, match="another user"):
        Scratch(folder, folder / "root", "n1")
