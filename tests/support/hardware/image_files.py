"""Synthetic .gbs and .bit files."""

import json
import struct

INTERFACE = "11111111-2222-3333-4444-555555555555"
AFU = "aaaaaaaa-bbbb-cccc-dddd-eeeeeeeeeeee"
PAYLOAD = bytes.fromhex("ffffffffaa99556620000000")


def build_gbs(afu: str = AFU, interface: str = INTERFACE, contexts: int = 1, clusters: int = 1) -> bytes:
    cluster = {"name": "loopback", "total-contexts": contexts, "accelerator-type-uuid": afu}
    text = json.dumps({"afu-image": {"interface-uuid": interface, "accelerator-clusters": [cluster] * clusters}})
    return b"XeonFPGA\xb7GBSv001" + struct.pack("<I", len(text)) + text.encode() + b"\1"


def build_bit(design: str = "top", part: str = "7a35tcpg236", payload: bytes = PAYLOAD) -> bytes:
    fields = zip(b"abcd", (design, part, "2025/01/02", "03:04:05"), strict=True)
    header = b"".join(struct.pack(">BH", key, len(text) + 1) + text.encode() + b"\0" for key, text in fields)
    return bytes.fromhex("00090ff00ff00ff00ff0000001") + header + b"e" + struct.pack(">I", len(payload)) + payload
