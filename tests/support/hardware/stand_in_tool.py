"""Stands in for each vendor's tool, by the name that it is called by. `support.hardware.cards` installs it.

Files in the fake host's root steer it: `fault` says how loads go wrong, and `answers` replaces what a call prints.

Tests start this program hundreds of times, and importing `json` would double the time of each start. So the files that
it shares with the fake host hold Python literals, and only the tools that speak JSON import it.
"""

import os
import sys
import time

TOOL, ARGS = os.path.basename(sys.argv[0]), sys.argv[1:]
ROOT = os.path.dirname(os.path.dirname(sys.argv[0]))
STRANGER = "99999999-9999-9999-9999-999999999999"


def read(path, default=""):
    try:
        with open(os.path.join(ROOT, path), "rb") as file:
            return file.read().decode("latin-1")
    except FileNotFoundError:
        return default


def read_literal(path):
    return eval(read(path, "{}"))  # `ast` is slow to import too.


def write(path, text, mode="wb"):
    with open(os.path.join(ROOT, path), mode) as file:
        file.write(text.encode("latin-1"))


def after(flag):
    return ARGS[ARGS.index(flag) + 1]


def end(status=0, text=""):
    print(text)
    sys.exit(status)


def begin_load(file=None):
    """The image's bytes as text."""
    if FAULT == "hang":
        if os.fork():
            write("hung", f"{os.getpid()}\n", "ab")
        time.sleep(600)
    data = read(os.path.abspath(file)) if file else ""
    write("last-loaded", data)
    return data


def xrt():
    if ARGS[0] == "examine":
        cards = read_literal("xrt-cards")
        if not cards and "-f" in ARGS:  # As XRT 2.25 answers.
            end(1, f"ERROR: Unrecognized arguments:\n  -f\n  JSON\n  -o\n  {after('-o')}")
        if not cards:
            end(0, "XRT\n  Version              : 2.25.00\n\nDevice(s) Present\n  0 devices found")
        assert not os.path.exists(after("-o"))
        report = {"system": {"host": {"devices": [{"bdf": at, "vbnv": shell} for at, shell in cards.items()] or ""}}}
        if "-d" in ARGS:
            if after("-d") not in cards:
                end(1, "ERROR: No user or mgmt PF found")
            uuid = read(f"sys/bus/pci/devices/{after('-d')}/xclbinuuid").upper()
            region = {"id": "0", "xclbin_uuid": uuid, "compute_units": ""}
            report = {"devices": [{"device_status": "HANG" if read("ill") else "HEALTHY", "dynamic_regions": [region]}]}
        import json

        write(after("-o"), json.dumps(report))
        end()
    loaded = f"sys/bus/pci/devices/{after('-d')}/xclbinuuid"
    if ARGS[0] == "reset":
        if input("Are you sure you wish to proceed? [Y/n]: ") != "y" or FAULT == "silent":
            end(0, "Reset failed on Device")
        write(loaded, "00000000-0000-0000-0000-000000000000")
        write("ill", "")
        end(0, f"Successfully reset Device[{after('-d')}]")
    data = begin_load(after("-u"))
    if FAULT == "busy":
        end(1, "[XRT] ERROR: Xclbin on card is in use, can't change.")
    if FAULT == "unfit":
        end(1, "[XRT] ERROR: Xclbin does not match shell on card.")
    interfaces = read(f"sys/bus/pci/devices/{after('-d')}/interface_uuids").split()
    if FAULT == "invalid" or (interfaces and interfaces[0] not in data):
        end(1, f"[XRT] ERROR: See dmesg log for details. err = -22\nERROR: Could not program device {after('-d')}")
    if FAULT != "silent":
        write(loaded, STRANGER if FAULT == "stranger" else data[416:432].encode("latin-1").hex())
    end(0, f"INFO: xrt-smi program succeeded on {after('-d')}")


def fpgaconf():
    data = begin_load(ARGS[-1])
    segment = after("--segment")[2:] if "--segment" in ARGS else "0000"
    address = "{}:{}:{}.{}".format(segment, *(after(flag)[2:] for flag in ("-B", "-D", "-F")))
    if "-S" in ARGS and int(after("-S"), 16) != 1:  # Like OPAE 2.0.1, where -S is the socket, for a card on socket 1.
        end(4, "No suitable slots found.")
    if FAULT == "unfit" or not data.startswith("XeonFPGA"):
        end(2)
    import json

    image = json.loads(data[20:-1])["afu-image"]
    afu_file, interface = read_literal(f"opae-{address}")
    if image["interface-uuid"] != interface:
        end(4, "No suitable slots found.")
    if FAULT == "busy":
        end(5)
    afu = STRANGER if FAULT == "stranger" else image["accelerator-clusters"][0]["accelerator-type-uuid"]
    if FAULT != "silent" and os.path.exists(afu_file):
        write(afu_file, afu.replace("-", "") + "\n")


def aws():
    slots = read_literal("aws-slots")

    def device_row(slot):
        return f"AFIDEVICE    {slot}       0x1d0f      0xf000      0000:00:1{slot}.0"

    if TOOL.endswith("slots"):
        end(0, "\n".join(map(device_row, slots)))
    slot = after("-S")
    if slot not in slots:
        end(22, "Error: (22) invalid-argument")
    if TOOL == "fpga-load-local-image":
        begin_load()
        if FAULT == "unfit":
            write(f"slot-{slot}", "none load-failed 7 invalid-afi-id 5")
            end(5, "Error: (5) invalid-afi-id")
        if FAULT != "silent":
            write(f"slot-{slot}", f"{'agfi-' + '9' * 17 if FAULT == 'stranger' else after('-I')} loaded 0 ok 0")
    elif TOOL == "fpga-clear-local-image" and FAULT != "silent":
        write(f"slot-{slot}", "No AFI cleared 1 ok 0")
        write("ill", "")
    state = read(f"slot-{slot}", "none cleared 1 ok 0")
    if FAULT == "busy":
        state = "none busy 2 ok 0"
    if read("ill"):
        state = "none load-failed 7 afi-power-violation 17"
    end(0, f"AFI          {slot}       {state}       {slots[slot]}\n{device_row(slot)}")


def fpgautil():
    assert ARGS[::2] == ["-b", "-f"]
    assert ARGS[1].replace("-", "").replace(".", "").isalnum(), "the name reaches a shell"
    if FAULT == "unprivileged":
        print(f"cp: cannot create regular file '/lib/firmware/{ARGS[1]}': Permission denied", file=sys.stderr)
        for name in ("flags", "firmware"):
            print(f"{read('shell-error').format(f'/sys/class/fpga_manager/fpga0/{name}')}", file=sys.stderr)
        end(0, f"BIN FILE {GOOD_FPGAUTIL}")
    begin_load(ARGS[1])
    write(os.path.abspath("state.txt"), "")
    state = {"": "operating", "silent": "unknown"}.get(FAULT, "write error")
    write("sys/class/fpga_manager/fpga0/state", state)
    write("sys/class/fpga_manager/fpga0/status", "reconfig incompatible image" if FAULT == "unfit" else "")
    end(0, f"BIN FILE {'loading through FPGA manager failed' if 'error' in state else GOOD_FPGAUTIL}")


def openfpgaloader():
    if ARGS == ["--scan-usb"]:
        end(
            0,
            "empty\n\x1b[32mBus device vid:pid       probe_type manufacturer serial product\x1b[0m\n" + read("probes"),
        )
    chain = read(f"chain-{after('--busdev-num')}")
    if FAULT == "busy" or not chain:
        end(1, "JTAG init failed with: unable to open ftdi device")
    if "--reset" in ARGS and "zynq" in chain:
        end(1, "Error: Failed to claim FPGA device: Error: can't flash Zynq7000")
    if "--detect" in ARGS or "--reset" in ARGS:
        end(0, chain)
    if ARGS[-1].endswith(".svf"):
        end(1, "TDO value 11 isn't the one expected: 00000021") if FAULT else end(0, "end of SVF file")
    if "xilinx" in chain and not ARGS[-1].endswith((".bit", ".bin")):
        write("flash-written", ARGS[-1])
    begin_load(ARGS[-1])
    shows_status = "xilinx" in chain and "spartan3" not in chain
    end(0, "Done\n" + (f"ir: 1 isc_done 1 isc_ena 0 init 1 done {int(not FAULT)}" if shows_status else ""))


def boardctl():
    """What an operator might write for the command driver."""
    action, region = ARGS[:2]
    if action == "load":
        begin_load(ARGS[2])
        if FAULT == "busy":
            end(1, "the board is busy")
        if FAULT != "silent":
            write(f"board-{region}", "stranger" if FAULT == "stranger" else ARGS[3])
            end(0, "configured")
    elif action == "reset":
        write(f"board-{region}", "")
        write("ill", "")
    elif action == "health" and read("ill"):
        end(1, "too hot")
    elif action == "identify":
        end(0, read(f"board-{region}"))


GOOD_FPGAUTIL = "loaded through FPGA manager successfully"
TOOLS = {
    "xrt-smi": xrt,
    "xbutil": xrt,
    "fpgaconf": fpgaconf,
    "fpga-describe-local-image": aws,
    "fpga-describe-local-image-slots": aws,
    "fpga-load-local-image": aws,
    "fpga-clear-local-image": aws,
    "fpgautil": fpgautil,
    "openFPGALoader": openfpgaloader,
    "boardctl": boardctl,
}

write("calls", ascii([TOOL, *ARGS]) + "\n", "ab")
FAULT = read("fault")
for words, (status, text) in read_literal("answers").items():
    if " ".join([TOOL, *ARGS]).startswith(words):
        end(status, text)
if FAULT == "garbage":
    sys.stdout.buffer.write(b"\xff\xfe{[ \0 segmentation fault?\n")
elif ARGS in (["--version"], ["-V"]):
    end(int(TOOL == "fpgaconf"), f"{TOOL} 2.19.0")
else:
    TOOLS[TOOL]()
