import gc
import os
import signal
import sys

import pytest
from hypothesis import HealthCheck, Phase, settings
from hypothesis.internal.conjecture import providers

pytest_plugins = ["support.selection", "support.servers", "support.fixtures"]

# A developer's own cluster and tuning must not reach the tests. Where nats-server lives is a fact about the machine.
for name in [name for name in os.environ if name.startswith("REFAB_") and name != "REFAB_NATS_SERVER"]:
    del os.environ[name]

# The command fits its tables to COLUMNS, which pytest's worker processes inherit from the readline library.
os.environ.pop("COLUMNS", None)

# Tests start hundreds of Python processes, and without cached bytecode each would compile its imports again.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
sys.dont_write_bytecode = False

# The same examples in every run, however loaded the machine. `make fuzz` tries many more, and new ones each time.
_UNHURRIED = settings(deadline=None, database=None, suppress_health_check=[HealthCheck.too_slow])
settings.register_profile("seeded", _UNHURRIED, derandomize=True)
settings.register_profile("thorough", _UNHURRIED, derandomize=False, max_examples=5000, phases=[Phase.generate])
settings.load_profile("seeded")

# Hypothesis also draws constants from all imported source, so examples would depend on which tests ran before.
_constants_in_source = providers._get_local_constants
providers._get_local_constants = lambda: (
    providers.Constants() if settings.default.derandomize else _constants_in_source()
)

# A shell starts background commands with Ctrl-C ignored, and the commands under test would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)

# With Python's default threshold, a search through all the imported modules and collected tests runs every few seconds.
gc.set_threshold(50_000)


def pytest_collection_finish() -> None:
    gc.freeze()


@pytest.fixture(scope="session", autouse=True)
def _private_default_home(tmp_path_factory: pytest.TempPathFactory) -> None:
    """Without REFAB_HOME, a client would find the developer's cluster in the XDG state folder."""
    os.environ["XDG_STATE_HOME"] = str(tmp_path_factory.mktemp("state"))
