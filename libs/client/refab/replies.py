"""The models of the gateway's replies, under the import path that the manual gives for them."""

from refab_common.contracts.api.replies import (
    Devices,
    ListedImage,
    LogPiece,
    Nodes,
    OwnFile,
    SetAside,
    Status,
    StoredFile,
    Wait,
    WaitCause,
    WaitPart,
)

__all__ = [
    "Devices",
    "ListedImage",
    "LogPiece",
    "Nodes",
    "OwnFile",
    "SetAside",
    "Status",
    "StoredFile",
    "Wait",
    "WaitCause",
    "WaitPart",
]
