"""Loads, inspections and checks through real drivers, against stand-in tools."""

import asyncio
import hashlib
import json
import socket
import threading
from types import SimpleNamespace
from unittest.mock import AsyncMock

from refab_common.contracts.cluster import NodeConfig
from refab_common.contracts.requests.gateway import FileChunk
from refab_common.contracts.resources import Allocation, Image, RegionId, WholeRegion
from refab_common.tree import with_region
from refab_worker.devices import manager
from refab_worker.devices.grants import job_variables
from refab_worker.devices.hardware import Hardware
from refab_worker.domain import effects
from refab_worker.file_cache import FileCache
from support.hardware.cards import BOARD_COMMANDS
from support.hardware.image_files import build_bit

BIT = build_bit()
IMAGE = Image(name="top", type="xc7a35t", functions={"blink": 3}, file=hashlib.sha256(BIT).hexdigest())
WHERE, KEY = RegionId(node="n1", device="card", index=0), ("card", 0)


class Bench:
    """A device manager with one device, and a stand-in for the worker's core."""

    def __init__(self, folder, device, preloads=None):
        self.notices, self.stored = [], BIT
        self.hardware = Hardware(NodeConfig(name="n1", gpus=0, devices=[device]), preloads or {}, folder)
        self.core = SimpleNamespace(allocations={}, loads={}, node=self.hardware.probe("w", None, (), ()))
        self.files = FileCache(folder / "files", self._read)
        self.manager = manager.DeviceManager(self.core, self.hardware, self.files, self.notices.append, AsyncMock())

    async def _read(self, query):
        return FileChunk(data=self.stored[query.offset :], size=len(self.stored))

    def outcome(self, work):
        asyncio.run(work)
        return self.notices.pop() if self.notices else None

    def load(self, image=IMAGE, **options):
        ended = self.outcome(self.manager.load(effects.LoadImage(WHERE, image, "cause", **options)))
        self.core.node = with_region(self.core.node, WHERE, image=ended.image)
        return ended

    def inspect(self, reset=False):
        return self.outcome(self.manager.inspect(effects.InspectRegion(WHERE, IMAGE, reset)))

    def check(self):
        return self.outcome(self.manager.check(KEY))


def whole(**options):
    region = WholeRegion(device="card", region=0, owner="ann", **options)
    return Allocation(id="a", shape="s", node="n1", worker="w", cpus=1, memory_bytes=1, whole=region)


def test_a_decayed_copy_is_fetched_again_and_a_damaged_original_is_never_loaded(host, tmp_path):
    bench = Bench(tmp_path, host.add_board())
    bench.files.path(IMAGE.file).write_bytes(b"decayed")
    assert (bench.load().image, host.last_loaded) == (IMAGE, BIT)

    bench.files.path(IMAGE.file).write_bytes(b"decayed")
    bench.stored, calls = b"damaged", host.calls
    ended = bench.load()
    assert (ended.image, ended.blames_image, "damaged" in ended.error, host.calls) == (None, True, True, calls)


def test_a_reset_goes_first_or_alone(host, tmp_path):
    bench = Bench(tmp_path, host.add_board())
    assert bench.load(reset=True).image == IMAGE
    assert [call[1] for call in host.calls if call[1] in ("reset", "load")] == ["reset", "load"]
    ended = bench.load(None, reset=True, kept=IMAGE)
    assert (ended.image, ended.error) == (None, None)

    host.answer("boardctl reset", "")  # As on cards whose reset leaves the image.
    bench.load()
    assert bench.load(None, reset=True, kept=IMAGE).image == IMAGE


def test_only_a_driver_that_reads_back_can_vouch_for_a_region_after_a_whole_region_job(host, tmp_path):
    reading = Bench(tmp_path / "a", host.add_board())
    reading.load()
    assert reading.inspect().image == IMAGE
    host.write("board-0", "the-jobs-own")
    assert reading.inspect().image is None

    blind = Bench(tmp_path / "b", host.add_board(load=BOARD_COMMANDS["load"], success="configured"))
    assert blind.load().image == IMAGE
    assert blind.inspect().image is None
    assert not blind.hardware.drivers["card"].holds(0, IMAGE)


def test_a_check_reports_only_differences_and_spares_a_lent_or_loading_region(host, tmp_path):
    bench = Bench(tmp_path, host.add_board())
    bench.load()
    assert bench.check() is None
    host.write("board-0", "stranger")
    host.write("ill", "yes")

    calls = host.calls
    for records, entry in ((bench.core.allocations, {"allocation": whole()}), (bench.core.loads, {"region": WHERE})):
        records["one"] = SimpleNamespace(**entry)
        assert (bench.check(), host.calls) == (None, calls)
        records.clear()
    found = bench.check()
    assert (found.image, "too hot" in found.fault) == (None, True)


def test_a_restart_never_loads_the_first_image_under_a_job(host, tmp_path):
    (tmp_path / "top.bit").write_bytes(BIT)
    device = host.add_board().model_copy(update={"loaded": "top"})
    bench = Bench(tmp_path, device, {"top": (IMAGE, tmp_path / "top.bit")})
    own = host.write("board-0", "the-jobs-own")

    def probed(used, busy):
        return bench.hardware.probe("w", bench.core.node, used, busy).devices[0].regions[0].image, own.read_text()

    assert probed([KEY], [KEY]) == (IMAGE, "the-jobs-own")
    assert probed([KEY], []) == (None, "the-jobs-own")
    assert probed([], []) == (IMAGE, IMAGE.file)


def test_a_driver_that_hangs_by_itself_fails_the_load_and_gets_no_second_one(host, tmp_path, monkeypatch):
    bench, released, loads = Bench(tmp_path, host.add_board()), threading.Event(), []
    monkeypatch.setattr(manager, "TOOL_CALLS", 0)
    monkeypatch.setattr(manager, "SPARE_SECONDS", 0.2)
    monkeypatch.setattr(bench.hardware, "load", lambda *_: (loads.append(1), released.wait(60)))
    assert ["did not answer" in bench.load().error for _ in range(2)] == [True, True]
    assert loads == [1]
    released.set()


def test_a_discovered_card_is_named_to_its_job_in_the_vendors_way_too(host, tmp_path):
    host.add_xrt("0000:03:00.1")
    bench = Bench(tmp_path, host.add_xrt("0000:17:00.1"))
    assert bench.core.node.devices[0].type.startswith("xilinx")

    def told(allocation):
        variables = job_variables(bench.hardware, allocation)
        assert (variables["XILINX_VISIBLE_DEVICES"], variables["REFAB_PCI_ADDRESSES"]) == ("1", "0000:17:00.1")
        return json.loads(variables["REFAB_DEVICES"])

    card = {"device": "card", "region": 0, "address": "0000:17:00.1"}
    assert told(whole()) == [card | {"function": None, "instance": None}]
    assert told(whole(image=IMAGE, functions={"blink": 2})) == [
        card | {"function": "blink", "instance": instance} for instance in (0, 1)
    ]


def test_a_node_without_an_address_is_reached_under_its_host_name(tmp_path, monkeypatch):
    def reported(**config):
        return Hardware(NodeConfig(name="n1", gpus=0, **config), {}, tmp_path).probe("w", None, (), ()).address

    monkeypatch.delenv("REFAB_LOCAL_CLUSTER", raising=False)
    assert (reported(), reported(address="n1.lab")) == (socket.gethostname(), "n1.lab")
