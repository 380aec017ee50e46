"""The gateway refuses to start with partitions or accounts that it cannot use."""

import pytest

from refab_common.errors import BadInput
from refab_common.settings import from_environment
from refab_gateway.slurm_settings import SlurmSettings


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("PARTITIONS", "a:kind=x b:zone=y", "must use the same label, and these use kind and zone"),
        ("PARTITIONS", "gpu:a100", "write it like gpu:kind=a,b"),
        ("PARTITIONS", "gpu:", "is not a selector"),
        ("PARTITIONS", "a,b", "is not a name"),
        ("PARTITIONS", "a a", "a is listed twice"),
        ("ACCOUNTS", "phys=optics", "is not a name"),
        ("ACCOUNTS", "phys:", "is not a name"),
        ("QOS", "normal,long", "is not a name"),
    ],
)
def test_a_bad_setting_is_named_with_its_cause(monkeypatch, name, value, message):
    monkeypatch.setenv(f"REFAB_SLURM_{name}", value)

    with pytest.raises(BadInput, match=f"REFAB_SLURM_{name}: .*{message}"):
        from_environment(SlurmSettings)
