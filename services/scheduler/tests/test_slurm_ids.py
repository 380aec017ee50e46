"""The integer ids that Slurm's tools expect of every job."""

import pytest

from refab_common.contracts import events
from refab_common.contracts.jobs import FIRST_SLURM_ID_OF_ARRAYS
from refab_common.contracts.requests.scheduler import ListJobs
from refab_common.contracts.restoring import RESTORATION, Restoration
from refab_common.errors import BadInput
from support.counting import calls_made_by


def slurm_ids(cluster, array, indexes):
    return {cluster.job(f"{array}.{index}").slurm_id: f"{array}.{index}" for index in indexes}


def test_each_job_has_an_integer_of_its_own_which_finds_it_before_and_after_it_ends(cluster):
    sparse, single, dense = cluster.submit(array="3,10-11,2000000000"), cluster.submit(), cluster.submit(array="0-2")
    ids = slurm_ids(cluster, sparse, (3, 10, 11, 2_000_000_000)) | slurm_ids(cluster, dense, range(3))
    assert list(ids) == list(range(FIRST_SLURM_ID_OF_ARRAYS, FIRST_SLURM_ID_OF_ARRAYS + 7))
    assert (cluster.job(single).slurm_id, cluster.job(dense).slurm_id) == (2, 3)

    for ending in (sparse, dense, single):
        cluster.restart("scheduler")
        assert {number: cluster.views.id_for_slurm_id(number) for number in ids} == ids
        cluster.change("cancel", ending)
    assert cluster.views.id_for_slurm_id(max(ids) + 1) == str(max(ids) + 1)


def test_no_integer_names_two_jobs_when_a_restore_has_skipped_to_very_large_ids(cluster):
    before = cluster.submit(array="1-5")
    mark = Restoration(id="r1", seconds=10**5, next_job=FIRST_SLURM_ID_OF_ARRAYS - 1)
    cluster.parts["scheduler"].stored[RESTORATION] = {RESTORATION: mark.model_dump_json()}
    cluster.restart("scheduler")
    submitted = [cluster.submit(array="1-5") for _ in range(4)]
    numbers = [number for array in (before, *submitted) for number in slurm_ids(cluster, array, range(1, 6))]
    assert len({*numbers, *map(int, submitted)}) == 5 * 5 + 4


def test_a_worker_gets_the_slurm_id_in_place_of_its_placeholder(cluster):
    cluster.add_node("n1")
    patterns = {"variables": {"ID": "{slurm_id}", "KEPT": "{{slurm_id}}"}, "stdout": "{slurm_id:012}-{index}"}
    cluster.submit(array="7-8", templated=True, **patterns)
    programs = [batch.program for event in cluster.published(events.JobsAssigned) for batch in event.batches]
    assert [(one.variables, one.streams.stdout) for one in programs] == [
        ({"ID": "1000000000", "KEPT": "{slurm_id}"}, "001000000000-{index}"),
        ({"ID": "1000000001", "KEPT": "{slurm_id}"}, "001000000001-{index}"),
    ]


def test_the_placeholder_is_refused_where_it_would_not_be_filled_in(cluster):
    with pytest.raises((BadInput, ValueError), match="unknown placeholder"):
        cluster.submit(stdout="{slurm_id}.txt")


def test_listing_a_job_costs_no_more_in_an_array_with_many_separate_indexes(cluster):
    def calls_for_last_page(size):
        array = cluster.submit(array=f"1-{2 * size}:2", hold=True)
        query = ListJobs(job=array, after=f"{array}.{2 * size - 200}", limit=100)
        assert len(cluster.views.page(query).jobs) == 100
        return calls_made_by(lambda: cluster.views.page(query))

    assert calls_for_last_page(2000) < 2 * calls_for_last_page(200)
