"""Which address a forward connects to, for listeners on all addresses. Real servers in tests stay on loopback."""

from ipaddress import ip_address
from unittest.mock import Mock

import pytest

from refab_common.errors import Refused
from refab_worker.channels import ports

OWN, OTHER = 1, 2


@pytest.fixture
def dial(monkeypatch):
    def dial(listeners, later=None, refusing=()):
        """Returns the address that was connected to. `later` is the list of listeners once that has happened."""

        def create_connection(address, *rest):
            nonlocal listeners
            if address[0] in refusing:
                raise ConnectionRefusedError
            listeners = listeners if later is None else later
            return Mock(host=address[0])

        def current(port):
            return [ports.Listener(ip_address(address), port, inode) for address, inode in listeners.items()]

        monkeypatch.setattr(ports, "_listeners", current)
        monkeypatch.setattr(ports, "_socket_inodes", lambda launcher: {OWN})
        monkeypatch.setattr(ports.socket, "create_connection", create_connection)
        return ports.connect(0, "1", 8888).host

    return dial


def test_a_listener_on_all_addresses_is_reached_on_loopback(dial):
    assert dial({"0.0.0.0": OWN}) == "127.0.0.1"
    assert dial({"::": OWN}) == "::1"
    assert dial({"::": OWN}, refusing=["::1"]) == "127.0.0.1"
    assert dial({"0.0.0.0": OWN, "::": OTHER}) == "127.0.0.1"


@pytest.mark.parametrize("listeners", [{"0.0.0.0": OWN, "127.0.0.1": OTHER}, {"::": OWN, "0.0.0.0": OTHER}])
def test_an_address_that_another_process_would_answer_on_is_not_used(dial, listeners):
    with pytest.raises(Refused, match="cannot connect to port 8888"):
        dial(listeners, refusing=["::1"])


def test_the_job_may_stop_listening_during_the_connection_but_nobody_may_take_its_place(dial):
    assert dial({"127.0.0.1": OWN}, later={}) == "127.0.0.1"
    with pytest.raises(Refused, match="outside the job"):
        dial({"127.0.0.1": OWN}, later={"127.0.0.1": OTHER})
