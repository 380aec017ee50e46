import os
import signal

import pytest

pytest_plugins = ["support.servers", "support.fixtures"]

# A developer's own cluster and tuning must not reach the tests. Where nats-server lives is a fact about the machine.
for name in [name for name in os.environ if name.startswith("REFAB_") and name != "REFAB_NATS_SERVER"]:
    del os.environ[name]

# A shell starts background commands with Ctrl-C ignored, and the commands under test would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(scope="session", autouse=True)
def _private_default_home(tmp_path_factory: pytest.TempPathFactory) -> None:
    """Without REFAB_HOME, a client would find the developer's cluster in the XDG state folder."""
    os.environ["XDG_STATE_HOME"] = str(tmp_path_factory.mktemp("state"))
