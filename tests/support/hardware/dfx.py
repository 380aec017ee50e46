"""Bundles for dfx-mgr, and a Kria board for a fake host."""

import io
import json
import sys
import tarfile
from pathlib import Path

from refab_common.contracts.cluster import DeviceConfig

SHELL = "k26-dfx-2rp"
OVERLAY = b"\xd0\x0d\xfe\xed firmware-name\0partial-fpga-config\0"


def accelerator_files(name="AES128", slots=(0, 1), accel_type="SIHA_PL_DFX"):
    """By path, laid out and named like those of AMD's two-slot shell."""
    files = {}
    for slot in slots:
        folder, stem = f"{SHELL}/{name}/{name}_slot{slot}", f"opendfx_shell_i_RP_{slot}_{name}_inst_{slot}_partial"
        devices = [{"dev_name": dev_name} for dev_name in platform_devices(slot)]
        files[f"{folder}/{stem}.bit.bin"] = f"{name} for slot {slot}".encode()
        files[f"{folder}/{stem}.dtbo"] = OVERLAY
        files[f"{folder}/accel.json"] = json.dumps({"accel_type": accel_type, "accel_devices": devices}).encode()
    return files


def platform_devices(slot):
    return [f"8{2 * slot}000000.AccelConfig", f"8{2 * slot + 1}000000.rm_comm_box"]


def build_bundle(files):
    """A value that is text makes a symbolic link to it."""
    packed = io.BytesIO()
    with tarfile.open(fileobj=packed, mode="w") as archive:
        for path, content in files.items():
            member = tarfile.TarInfo(path)
            if isinstance(content, str):
                member.type, member.linkname = tarfile.SYMTYPE, content
                archive.addfile(member)
            else:
                member.size = len(content)
                archive.addfile(member, io.BytesIO(content))
    return packed.getvalue()


def add_kria(host, release="2024.2"):
    source = Path(__file__).with_name("stand_in_dfx_client.py").read_text()
    host.write("bin/dfx-mgr-client", f"#!{Path(sys.executable).resolve()} -IS\n{source}").chmod(0o755)
    host.write("dfx-release", release)
    host.write(f"lib/firmware/xilinx/{SHELL}/shell.json", '{"shell_type": "PL_DFX", "num_pl_slots": "2"}')
    for number, name in enumerate([*platform_devices(0), *platform_devices(1), "a0100000.SIHA_Manager"], 4):
        host.write(f"sys/bus/platform/devices/{name}/uio/uio{number}/uevent", f"DEVNAME=uio{number}\n")
    return DeviceConfig(name="kria", driver="dfx-mgr", type=SHELL, regions=2)
