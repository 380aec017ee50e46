"""Whole and fractional GPUs, by model."""

from refab_worker.domain.notices import GpusChecked


def gpus(cluster):
    running = (run for run in cluster.executions if run.end is None)
    return {run.job: [f"{run.allocation.node}/{part.gpu}" for part in run.allocation.gpus] for run in running}


def test_a_job_gets_only_the_model_that_it_names(cluster):
    cluster.add_node("n1", gpus=["NVIDIA A100", "NVIDIA A10", "Tesla T4", "NVIDIA A100"])
    wanted = [(1, "a10"), (2, "A100"), (1, "V100|T4"), (1, "A10"), (0.5, "H100")]
    a10, pair, either, busy, absent = (cluster.submit(gpus=count, gpu_model=model) for count, model in wanted)
    assert gpus(cluster) == {a10: ["n1/gpu1"], pair: ["n1/gpu0", "n1/gpu3"], either: ["n1/gpu2"]}

    for job in (pair, a10):
        cluster.finish(job)
    assert (gpus(cluster), cluster.job(absent).state) == ({either: ["n1/gpu2"], busy: ["n1/gpu1"]}, "pending")


def test_fractions_fill_one_gpu_and_leave_the_other_whole(cluster):
    cluster.add_node("n1", gpus=2)
    parts = [cluster.submit(gpus=share) for share in (0.3, 0.3, 0.4)]
    whole = cluster.submit(gpus=1)
    assert gpus(cluster) == {job: ["n1/gpu0"] for job in parts} | {whole: ["n1/gpu1"]}


def test_a_fraction_is_never_split_over_two_gpus(cluster):
    cluster.add_node("n1", gpus=2)
    first, _, third = (cluster.submit(gpus=0.6) for _ in range(3))
    assert cluster.why(third).code == "gpus-busy"
    cluster.finish(first)
    assert gpus(cluster)[third] == ["n1/gpu0"]


def test_a_faulty_gpu_is_given_to_nobody_until_it_recovers(cluster):
    cluster.add_node("n1", gpus=2)
    cluster.tell("worker:n1", GpusChecked(faults={"gpu0": "it has fallen off the bus"}))
    cluster.settle()
    first, second = cluster.submit(gpus=1), cluster.submit(gpus=1)
    assert gpus(cluster) == {first: ["n1/gpu1"]}

    cluster.tell("worker:n1", GpusChecked(faults={}))
    cluster.settle()
    assert gpus(cluster)[second] == ["n1/gpu0"]
