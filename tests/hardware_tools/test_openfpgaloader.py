"""The real openFPGALoader, driven by our driver, programs simulated Xilinx chips through its XVC cable."""

from contextlib import ExitStack

import pytest

from refab_devices.driver import DeviceError, driver_class
from support.hardware.image_files import build_bit
from support.hardware.jtag import SYNC_WORD, WRITE_IDCODE, Chip, Fpga, serve_chain

RELEASES = {"0.10": "bookworm", "0.13": "trixie"}
BOARDS = {  # The part as a .bit file names it, and the chips of the JTAG chain.
    "xc7a35t": ("7a35tcpg236", lambda: [Fpga(0x0362D093)]),
    "xc3s500e": ("3s500evq100", lambda: [Fpga(0x01C22093)]),
    "xc7z020": ("7z020clg400", lambda: [Chip(0x4BA00477, 4), Fpga(0x03727093)]),
    "xczu9": ("xczu9eg-ffvb1156-2-e", lambda: [Fpga(0x04738093, 12), Chip(0x5BA00477, 4)]),
}
on_every_board = pytest.mark.parametrize("board", BOARDS)


@pytest.fixture(scope="module", params=RELEASES)
def tool(request, debian_program):
    return request.param, debian_program("openfpgaloader", RELEASES[request.param], "openFPGALoader")


@pytest.fixture
def connect(tool, host, install, drive):
    """Gives a driver for a chain. The probe exists only in the fake sysfs, and the XVC cable stands in for it."""
    with ExitStack() as stack:

        def connect_to(chips, **options):
            config = host.add_probe()
            port = stack.enter_context(serve_chain(*chips))
            install("openFPGALoader", [*tool[1], "--ip", "127.0.0.1", "--port", str(port)])
            return drive(config, address="210319A", options={"cable": "xvc-client", **options}, load_timeout=60)

        yield connect_to


@pytest.fixture
def chips(board):
    return BOARDS[board][1]()


@pytest.fixture
def fpga(chips):
    return next(chip for chip in chips if isinstance(chip, Fpga))


def payload(idcode, fill):
    return SYNC_WORD + WRITE_IDCODE + idcode.to_bytes(4) + fill * 401


def bit_file(board, idcode, fill=b"a"):
    return build_bit(part=BOARDS[board][0], payload=b"\xff" * 16 + payload(idcode, fill))


def test_the_version_is_read(tool, connect):
    connect([Fpga(0x0362D093)])
    assert driver_class("openfpgaloader").versions()["openFPGALoader"].startswith(tool[0])


@on_every_board
def test_a_chip_is_recognised_loaded_reset_and_loaded_again(board, chips, fpga, connect, stored):
    driver = connect(chips)
    assert driver.config.type == board
    for fill in (b"a", b"b"):
        image, file = stored(bit_file(board, fpga.idcode, fill))
        driver.load(0, image, file)
        assert fpga.design.startswith(payload(fpga.idcode, fill)[:-1])
        assert driver.holds(0, image)
        driver.reset(0)
        assert (fpga.design, driver.identity(0)) == (None, None)


@on_every_board
def test_a_bitstream_that_the_chip_does_not_start_is_a_failed_load(board, chips, fpga, connect, stored):
    driver = connect(chips)
    driver.load(0, *stored(bit_file(board, fpga.idcode)))
    with pytest.raises(DeviceError, match="the chip's DONE signal is low") as raised:
        driver.load(0, *stored(bit_file(board, idcode=0x03631093)))
    assert (fpga.design, driver.identity(0), raised.value.blames_image) == (None, None, False)


def test_a_file_that_the_tool_cannot_read_is_a_failed_load_although_the_old_design_runs_on(connect, stored):
    fpga = Fpga(0x0362D093)
    driver = connect([fpga])
    driver.load(0, *stored(bit_file("xc7a35t", fpga.idcode)))
    run = driver.run

    def lose_the_file(*words):
        if "-m" in words:
            words[-1].unlink()
        return run(*words)

    driver.run = lose_the_file
    with pytest.raises(DeviceError, match="did not load design"):
        driver.load(0, *stored(bit_file("xc7a35t", fpga.idcode, b"b")))
    assert fpga.design.startswith(payload(fpga.idcode, b"a")[:-1])
    assert driver.identity(0) is None


@pytest.mark.parametrize("index", [0, 1])
def test_in_a_chain_of_two_the_done_signal_of_the_chosen_chip_counts(connect, stored, index):
    fpgas = [Fpga(0x0362D093), Fpga(0x0362D093)]
    chosen, other = fpgas[index], fpgas[1 - index]
    other.design = b"another design"
    driver = connect(fpgas, index=index)
    with pytest.raises(DeviceError, match="the chip's DONE signal is low"):
        driver.load(0, *stored(bit_file("xc7a35t", idcode=0x03631093)))
    driver.load(0, *stored(bit_file("xc7a35t", chosen.idcode)))
    assert chosen.design.startswith(payload(chosen.idcode, b"a")[:-1])
    assert other.design == b"another design"
