import pytest

from refab_common.errors import RefabError
from refab_ops.local_cluster import ports


def test_a_port_whose_server_has_yet_to_start_goes_only_to_one_who_had_it(monkeypatch: pytest.MonkeyPatch) -> None:
    chosen = ports.free_port()
    monkeypatch.setattr(ports, "_CANDIDATES", [chosen] * 100)

    with pytest.raises(RefabError, match="no free port"):
        ports.free_port()
    assert ports.free_port(preferred=chosen) == chosen
