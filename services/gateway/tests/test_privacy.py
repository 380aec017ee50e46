from refab_common.contracts.api.accounts import User
from refab_common.contracts.base import Reason
from refab_common.contracts.image_builds import ImageBuildJobChanged
from refab_common.contracts.jobs import Attempt
from refab_common.contracts.pools import Pool, PoolChanged, PoolJobs, PoolView, PoolWorkers
from refab_gateway.auth.callers import Caller
from refab_gateway.auth.privacy import outline_of_event, visible_pools


def test_what_a_pilot_said_is_for_operators():
    said = Reason(code="pilot-failed", message="/site/setup.sh: no such file")
    pool = PoolView(
        name="p",
        state="stopped",
        reason=said,
        workers=PoolWorkers(asked=0, queued=0, active=0, unknown=0),
        jobs=PoolJobs(running=0, succeeded=0, failed=0),
        ends_at=None,
        spec=Pool(name="p", provider="local", workers=1, setup=". /site/setup.sh"),
    )
    event = {"data": PoolChanged(pool="p", state="stopped", reason=said).model_dump()}

    (shown,) = visible_pools(Caller(User(name="ada")), (pool,))

    assert "/site" not in shown.model_dump_json() + str(outline_of_event(event))
    assert shown.reason.code == "pilot-failed"
    assert visible_pools(Caller(User(name="op", role="operator")), (pool,)) == (pool,)


def test_the_outline_of_an_event_about_a_build_job_names_none_of_its_files():
    reason = Reason(code="exit-code", message="it did not make secret.xclbin")
    attempt = Attempt.model_construct(number=1, node="n1", reason=reason, outputs="1" * 64)
    event = ImageBuildJobChanged(build="b1", job="2", state="failed", reason=reason, attempt=attempt)

    shown = outline_of_event({"data": event.model_dump()})["data"]

    assert (shown["attempt"], shown["reason"]["message"]) == (None, "exit code")
