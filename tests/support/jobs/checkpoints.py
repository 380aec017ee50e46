"""A test of checkpoints that is run against every kind of file store."""

from support.waiting import wait_until

COUNTING = """
trap 'echo $((n + 1)) > state/count; exit 0' USR1
mkdir -p state; n=$(cat state/count 2>/dev/null || echo 0)
echo "$n on $REFAB_NODE"
case $REFAB_ATTEMPT in
    1) echo 1 > state/count; exit 85;;
    2) touch "$0/2"; while :; do sleep 0.05; done;;
    3) trap 'printf half > state/count; kill -KILL $$' USR1; touch "$0/3"; while :; do sleep 0.05; done;;
esac
cat big state/count > result
"""


def check_checkpoints(local, folder):
    """On the nodes n1 and n2, an attempt exits with the agreed code, one is evicted, and one dies while it writes."""
    (folder / "big").write_bytes(big := bytes(range(256)) * 5000)
    job = local.client.submit(
        ["sh", "-c", COUNTING, folder],
        folder=folder,
        input="big",
        output="result",
        checkpoint="state",
        checkpoint_signal="usr1",
        checkpoint_exit_code=85,
    ).id
    for attempt in (2, 3):
        wait_until((folder / str(attempt)).exists, f"attempt {attempt} to be ready for its signal")
        node = local.await_state(job, "running").attempts[-1].node
        assert local.client.fetch(job, folder, checkpoint=True) == ["state/count"]
        assert (folder / "state/count").read_text() == f"{attempt - 1}\n"
        local.client.drain(node)
        wait_until(lambda n=attempt: len(local.client.job(job).attempts) > n, "the next attempt")
        local.client.uncordon(node)
    assert local.client.wait(job, timeout=60).jobs["succeeded"] == 1
    attempts = local.client.job(job).attempts
    assert [one.outcome for one in attempts] == ["checkpointed", "evicted", "evicted", "exited"]
    assert attempts[1].node != attempts[2].node != attempts[3].node
    lines = [f"{count} on {one.node}" for count, one in zip((0, 1, 2, 2), attempts, strict=True)]
    assert local.client.logs(job).decode().splitlines() == lines
    assert (folder / "result").read_bytes() == big + b"2\n"
