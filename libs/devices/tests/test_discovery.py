"""Completing a node's listed devices, and discovering its other cards."""

import pytest

from refab_common.contracts.cluster import DeviceConfig, NodeConfig
from refab_common.errors import BadInput
from refab_devices.discovery import resolve_devices
from refab_devices.driver import DeviceError
from support.hardware.cards import discovered_cards
from support.hardware.xclbin import (
    PLATFORM,
)


def test_cards_are_discovered_only_when_asked_and_listed_ones_keep_their_settings(host):
    host.add_xrt("0000:17:00.1")
    host.add_xrt("0000:b3:00.1")
    host.add_opae()
    assert (resolve_devices(NodeConfig(name="n")), host.calls) == ((), [])
    mine = DeviceConfig(name="mine", driver="xrt", address="B3:00.1", load_timeout="1m")
    assert resolve_devices(NodeConfig(name="n", devices=[mine], discover="xrt")) == (
        mine.model_copy(update={"address": "0000:b3:00.1", "type": PLATFORM}),
        DeviceConfig(name="xrt-17-00.1", driver="xrt", address="0000:17:00.1", type=PLATFORM),
    )


@pytest.mark.parametrize(
    ("devices", "discover", "cause"),
    [
        ([{}], [], "device a: there are several cards; give `address` as one of: 0000:17:00.1, 0000:b3:00.1"),
        ([{"address": "18:00.1"}], [], "there is no card at 0000:18:00.1"),
        ([{"address": "17:00.1"}, {"name": "b", "address": "0000:17:00.1"}], [], "a and b are both the card"),
        ([{"name": "xrt-b3-00.1", "address": "17:00.1"}], ["xrt"], "two devices called xrt-b3-00.1"),
        ([{"driver": "opae"}], [], "the opae driver finds no card"),
        ([], ["fpga-manager"], "card at fpga0 has no known type"),
        ([], ["command"], "cannot discover cards"),
    ],
)
def test_an_unclear_device_is_refused(host, devices, discover, cause):
    host.add_xrt("0000:17:00.1")
    host.add_xrt("0000:b3:00.1")
    host.add_fpga_manager()
    node = NodeConfig(name="n", devices=[{"name": "a", "driver": "xrt"} | one for one in devices], discover=discover)
    with pytest.raises((BadInput, DeviceError), match=cause):
        resolve_devices(node)


@pytest.mark.parametrize("driver", ["xrt", "aws", "openfpgaloader"])
def test_garbage_is_not_taken_for_no_cards(host, driver):
    host.add_xrt()
    host.add_aws()
    host.add_probe()
    host.fail("garbage")
    with pytest.raises(DeviceError, match=r"segmentation fault|cannot be read"):
        discovered_cards(driver)
