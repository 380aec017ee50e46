"""Stands in for dfx-mgr-client and its daemon, as they behave in the release that the file `dfx-release` names."""

import json
import os
import sys
from pathlib import Path

ROOT = Path(os.environ["REFAB_HOST_ROOT"])
SHELL = ROOT / "lib/firmware/xilinx/k26-dfx-2rp"
STATE = ROOT / "dfx-slots"
YEAR = int((ROOT / "dfx-release").read_text()[:4])
FAULT = (ROOT / "fault").read_text() if (ROOT / "fault").exists() else ""
LOAD, UNLOAD = ("-loadByName", "-unloadByHandle") if YEAR >= 2026 else ("-load", "-remove")
FAILURE = 0 if YEAR <= 2022 else 255


def print_row(name, kind, shell, places):
    pairs = "".join(f"{slot}->{handle}," for slot, handle in places) or "-1"
    slots, handles = (",".join(str(place[at]) for place in places) for at in (0, 1))
    short = shell if len(shell) <= 11 else f"{shell[:8]}..."
    if YEAR <= 2023:
        print(f"{name:>32}{kind:>20}{shell:>32}{'PL_DFX':>20}{'(2+0)':>20}{slots + ',' if slots else '-1':>20}")
    elif YEAR == 2024:
        print(f"{name:>30}{kind:>12}{shell:>24}{'no_id':>7}{'PL_DFX':>12}{'(0+2+0)':>20}{pairs:>16}")
    elif YEAR == 2025:
        print(f" 1 {kind:12}{'-':15}{'-':17}{short:12}no_id {'PL_DFX':10}{'(0+2+0)':19}{pairs:13}{name}")
    else:
        print(f" 1 {kind:12}{'-':10}{'-':10}{short:12}no_id {'(0+2+0)':13}{slots or '-1':9}{handles or '-1':7}{name}")


def list_packages(loaded):
    print("ID accelType #slots Accelerator" if YEAR >= 2026 else "Accelerator Accel_type #slots")
    print_row("k26-starter-kits", "XRT_FLAT", "k26-starter-kits", [(0, 0)] if FAULT == "flat" else [])
    for name, file in {file.parts[-3]: file for file in SHELL.glob("*/*/accel.json")}.items():
        places = [(slot, one["handle"]) for slot, one in loaded.items() if one["name"] == name]
        print_row(name, json.loads(file.read_text())["accel_type"], SHELL.name, places)


def load(loaded, name):
    for slot in ("0", "1"):
        if slot not in loaded and (folder := SHELL / name / f"{name}_slot{slot}").exists() and FAULT != "load":
            [bitstream] = folder.glob("*.bin")
            handle = int(slot) if YEAR <= 2023 else min({0, 1} - {one["handle"] for one in loaded.values()})
            loaded[slot] = {"name": name, "handle": handle, "bitstream": bitstream.read_text()}
            print(f"{name}: Loaded with slot_handle {handle}")
            return 0
    print(f"{name}: Load Error: -1")
    return FAILURE


def unload(loaded, handle):
    del loaded[next(slot for slot, one in loaded.items() if one["handle"] == int(handle))]
    print(f"remove from slot {handle} returns: {'-1 (Error)' if FAULT == 'unload' else '0 (Ok)'}")
    return FAILURE if FAULT == "unload" else 0


if __name__ == "__main__":
    state = json.loads(STATE.read_text()) if STATE.exists() else {}
    if sys.argv[1] == "-listPackage":
        sys.exit(list_packages(state))
    status = {LOAD: load, UNLOAD: unload}[sys.argv[1]](state, sys.argv[2])
    STATE.write_text(json.dumps(state))
    sys.exit(status)
