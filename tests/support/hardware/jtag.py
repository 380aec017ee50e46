"""A simulated JTAG chain with a Xilinx FPGA, served on loopback with the Xilinx Virtual Cable (XVC) protocol."""

import socket
import socketserver
import threading
from collections.abc import Iterator
from contextlib import contextmanager

SYNC_WORD = bytes.fromhex("aa995566")
WRITE_IDCODE = bytes.fromhex("30018001")
_CFG_IN, _IDCODE, _JPROGRAM, _JSTART = 0x05, 0x09, 0x0B, 0x0C

# The state machine of IEEE 1149.1: each state's successor when TMS is 0, and when it is 1.
_NEXT_STATE = {
    "reset": ("idle", "reset"),
    "idle": ("idle", "select-dr"),
    "select-dr": ("capture-dr", "select-ir"),
    "select-ir": ("capture-ir", "reset"),
}
for _register in ("dr", "ir"):
    _NEXT_STATE |= {
        f"capture-{_register}": (f"shift-{_register}", f"exit1-{_register}"),
        f"shift-{_register}": (f"shift-{_register}", f"exit1-{_register}"),
        f"exit1-{_register}": (f"pause-{_register}", f"update-{_register}"),
        f"pause-{_register}": (f"pause-{_register}", f"exit2-{_register}"),
        f"exit2-{_register}": (f"shift-{_register}", f"update-{_register}"),
        f"update-{_register}": ("idle", "select-dr"),
    }


class Chip:
    """A chip that can only name itself and be bypassed, like the debug port of a Zynq's processor."""

    def __init__(self, idcode: int, instruction_bits: int) -> None:
        self.idcode = idcode
        self.instruction_bits = instruction_bits
        self.instruction = _IDCODE
        self._register, self._length = 0, 1

    def status(self) -> int:
        return 0b01

    def obey(self, instruction: int) -> None:
        self.instruction = instruction

    def shift(self, state: str, bit: int) -> int:
        out = self._register & 1
        self._register = self._register >> 1 | bit << self._length - 1
        return out

    def enter(self, state: str) -> None:
        if state == "reset":
            self.instruction = _IDCODE
        elif state == "capture-ir":
            self._register, self._length = self.status(), self.instruction_bits
        elif state == "capture-dr":
            self._register, self._length = (self.idcode, 32) if self.instruction == _IDCODE else (0, 1)
        elif state == "update-ir":
            self.obey(self._register)


class Fpga(Chip):
    """A Xilinx FPGA. Like a real one, it starts only a bitstream that has the sync word and this chip's IDCODE."""

    def __init__(self, idcode: int, instruction_bits: int = 6) -> None:
        super().__init__(idcode, instruction_bits)
        self.design: bytes | None = None
        """The running bitstream, from its sync word on. DONE is high while there is one."""
        self._received: list[int] = []

    def status(self) -> int:
        return 0b110101 if self.design else 0b010001  # DONE, INIT, ISC_ENABLED, ISC_DONE, and the fixed 01.

    def obey(self, instruction: int) -> None:
        self.instruction = instruction & 0x3F  # On a Zynq UltraScale+, the upper six bits belong to the processor.
        if self.instruction == _JPROGRAM:
            self.design, self._received = None, []
        elif self.instruction == _JSTART:
            _, sync, rest = "".join(map(str, self._received)).partition(f"{int.from_bytes(SYNC_WORD):032b}")
            bits = sync + rest
            data = bytes(int(bits[at : at + 8], 2) for at in range(0, len(bits) - 7, 8))
            self.design = data if WRITE_IDCODE + self.idcode.to_bytes(4) in data else None

    def shift(self, state: str, bit: int) -> int:
        if state == "shift-dr" and self.instruction == _CFG_IN:
            self._received.append(bit)
        return super().shift(state, bit)


class _Chain:
    def __init__(self, chips: tuple[Chip, ...]) -> None:
        self._chips = chips
        self.state = "reset"

    def clock(self, tms: int, tdi: int) -> int:
        bit = tdi
        if self.state.startswith("shift"):
            for chip in self._chips:
                bit = chip.shift(self.state, bit)
        if (state := _NEXT_STATE[self.state][tms]) != self.state:
            self.state = state
            for chip in self._chips:
                chip.enter(state)
        return bit


@contextmanager
def serve_chain(*chips: Chip) -> Iterator[int]:
    """Gives the server's port. The first chip is the one next to TDI."""
    chain = _Chain(chips)

    class Handler(socketserver.StreamRequestHandler):
        timeout = 60

        def handle(self) -> None:
            while command := self.rfile.read(2):
                # The client sends a command in two writes, and a delayed acknowledgement would stall the second.
                self.connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_QUICKACK, True)
                if command == b"ge":
                    self.rfile.read(len("tinfo:"))
                    self.wfile.write(b"xvcServer_v1.0:2048\n")
                elif command == b"se":
                    self.wfile.write(self.rfile.read(len("ttck:") + 4)[-4:])
                else:
                    self.wfile.write(self._shift(int.from_bytes(self.rfile.read(len("ift:") + 4)[-4:], "little")))

        def _shift(self, count: int) -> bytes:
            size = (count + 7) // 8
            tms, tdi, tdo = self.rfile.read(size), self.rfile.read(size), bytearray(size)
            if chain.state == "idle" and not any(tms):  # Most clocks only pass time.
                return bytes(tdo)
            for at in range(count):
                byte, bit = divmod(at, 8)
                tdo[byte] |= chain.clock(tms[byte] >> bit & 1, tdi[byte] >> bit & 1) << bit
            return bytes(tdo)

    with socketserver.TCPServer(("127.0.0.1", 0), Handler) as server:
        thread = threading.Thread(target=server.serve_forever, args=(0.02,))
        thread.start()
        try:
            yield server.server_address[1]
        finally:
            server.shutdown()
            thread.join()
