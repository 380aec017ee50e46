"""A pytest plugin that chooses the tests of `make test-fast`, which passes the option `--fast`.

A fast run leaves out the tests that are marked `server`, `slow` or `heavy`. A test that uses the fixture `nats_server`
or `postgres_server` is marked `server` automatically. Any other test that starts a server in a fast run fails.
"""

import pytest

_SERVER_FIXTURES = {"nats_server", "postgres_server"}
_is_fast_run = False


def require_servers(what: str) -> None:
    """Every helper that starts a server calls this first."""
    if _is_fast_run:
        pytest.fail(f"`make test-fast` starts no server, but this test needs {what}; mark it with `pytest.mark.server`")


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption("--fast", action="store_true", help="leave out the tests that need a server or take long")


def pytest_configure(config: pytest.Config) -> None:
    global _is_fast_run
    _is_fast_run = config.getoption("fast")


@pytest.fixture(autouse=True)
def _no_nats_in_a_fast_run(monkeypatch: pytest.MonkeyPatch) -> None:
    """This also stops a test that runs `refab up` without the helpers."""
    if _is_fast_run:
        monkeypatch.setenv("REFAB_NATS_SERVER", "forbidden-in-make-test-fast")


@pytest.hookimpl(tryfirst=True)  # The option `-m` must see the automatic marks.
def pytest_collection_modifyitems(config: pytest.Config, items: list[pytest.Function]) -> None:
    for item in items:
        if _SERVER_FIXTURES.intersection(item.fixturenames):
            item.add_marker("server")
    if _is_fast_run:
        config.hook.pytest_deselected(items=[item for item in items if not _is_fast(item)])
        items[:] = filter(_is_fast, items)


def _is_fast(item: pytest.Item) -> bool:
    return not any(item.get_closest_marker(name) for name in ("server", "slow", "heavy"))
