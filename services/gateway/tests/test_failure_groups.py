"""Which failures count as alike, how many are grouped, and how output is labelled."""

import asyncio
from types import SimpleNamespace

import pytest

from refab_common.contracts.api.accounts import User
from refab_common.contracts.api.output_labels import OutputLabeller
from refab_common.contracts.base import Reason
from refab_common.contracts.requests.monitor import LastLine, LastLines
from refab_common.contracts.requests.scheduler import ListJobs
from refab_common.errors import Unreachable
from refab_gateway.auth.callers import Caller
from refab_gateway.queries import failures
from refab_gateway.queries.failures import Failure, group_failures, with_failures, words_of


@pytest.mark.parametrize(
    ("one", "other"),
    [
        ("No such file: '/data/my set/a.csv'", "No such file: '/tmp/b'"),
        ("cat: in/alpha: not found", "cat: ../beta/gamma: not found"),
        ("cannot open alpha.csv", "cannot open /data/beta.txt"),
        ("Tried to allocate 2.00 GiB (GPU 0)", "Tried to allocate 512 MiB (GPU 13)"),
        ("loss -1.5e-07 at step 9", "loss 3 at step 10000"),
        ("segfault at 0x7ffe12ab", "segfault at 0xdeadbeef"),
        ("no run 3fa85f64-5717-4562-b3fc-2c963f66afa6", "no run 9b1deb4d-3b7d-4bad-9bdd-2b0d7b3dcb6d"),
        ("45%|████▌     | 45 [00:01<00:02]", "5%|▌         | 5 [00:00<10:02]"),
        ("bad sample_7", "bad sample_123"),
    ],
)
def test_numbers_and_paths_are_alike(one, other):
    assert words_of(one) == words_of(other)


@pytest.mark.parametrize(
    ("one", "other"),
    [
        ("KeyError: 'alpha'", "KeyError: 'beta'"),
        ("/data/1: No such file or directory", "/data/1: Permission denied"),
        ("torch.cuda.OutOfMemoryError", "torch.cuda.CudaError"),
        ("ошибка чтения 1", "ошибка записи 1"),
    ],
)
def test_other_words_are_not_alike(one, other):
    assert words_of(one) != words_of(other)


def test_exit_codes_and_signals_are_causes_but_nodes_and_peaks_are_not():
    causes = [
        ("exit-code", "exited with 1", "a"),
        ("exit-code", "exited with 2", "a"),
        ("signal", "ended by SIGSEGV", "a"),
        ("signal", "ended by SIGBUS", "a"),
        ("exit-code", "exited with 2", "b"),
        *(
            ("memory-limit", f"it peaked at {peak}", node)
            for peak, node in zip(["9 MiB", "1 GiB", "2 GiB"], "abc", strict=True)
        ),
    ]
    failed = [
        Failure(f"1.{index}", Reason(code=code, message=f"{text} on {node}"), node, line=LastLine(text="oh"))
        for index, (code, text, node) in enumerate(causes)
    ]
    assert [(group.count, group.message) for group in group_failures(failed)] == [
        (3, "it peaked at 9 MiB on 3 nodes"),
        (2, "exited with 2 on 2 nodes"),
        (1, "exited with 1 on a"),
        (1, "ended by SIGSEGV on a"),
        (1, "ended by SIGBUS on a"),
    ]


def test_only_the_first_failures_are_grouped_and_the_monitor_may_be_down(cluster, monkeypatch):
    class SchedulerOnly:
        async def ask(self, query, **options):
            if not isinstance(query, ListJobs):
                raise Unreachable("the monitor does not answer")
            return cluster.views.page(query.model_copy(update={"limit": 4}))

    def explained():
        caller = Caller(User(name="user", role="user"))
        return asyncio.run(with_failures(SchedulerOnly(), caller, cluster.job(array), cluster.why(array)))

    cluster.add_node("n1")
    array = cluster.submit(runtime=1, exit_code=3, array="1-12")
    cluster.advance(100)
    why = explained()
    assert ([group.count for group in why.failures], why.has_more_failures) == ([12], False)
    assert why.failures[0].no_line_reason == "the monitor, which stores the output, does not answer"
    monkeypatch.setattr(failures, "MOST_FAILURES", 10)
    why = explained()
    assert ([group.count for group in why.failures], why.has_more_failures) == ([10], True)


def test_it_waits_while_late_output_keeps_coming(cluster, monkeypatch):
    clock = SimpleNamespace(now=0)

    class SlowMonitor:
        async def ask(self, query, **options):
            if isinstance(query, ListJobs):
                return cluster.views.page(query)
            clock.now += 3  # Each answer has one more line, and that of the last job never comes.
            late = [LastLine(no_line_reason="late", may_arrive=True)] * len(query.ends)
            return LastLines(lines=[LastLine(text="oh"), *late[1:]] if late[1:] else late)

    monkeypatch.setattr(failures, "time", SimpleNamespace(monotonic=lambda: clock.now))
    monkeypatch.setattr(failures, "POLL_SECONDS", 0)
    cluster.add_node("n1")
    array = cluster.submit(runtime=1, exit_code=3, array="1-5")
    cluster.advance(100)
    caller = Caller(User(name="user", role="user"))
    why = asyncio.run(with_failures(SlowMonitor(), caller, cluster.job(array), cluster.why(array)))
    assert [(group.count, group.last_line or group.no_line_reason) for group in why.failures] == [
        (4, "oh"),
        (1, "late"),
    ]


def test_labels_do_not_depend_on_where_the_pieces_are_cut():
    data = b"one\n\n\xfftwo"
    for cut in range(len(data) + 1):
        labeller = OutputLabeller()
        pieces = [("1", 1, data[:cut]), ("1", 1, data[cut:]), ("1", 2, b"three")]
        labelled = b"".join(labeller.label(*piece) for piece in pieces) + labeller.finish()
        assert labelled == b"[1 attempt 1] one\n[1 attempt 1] \n[1 attempt 1] \xfftwo\n[1 attempt 2] three\n"
