"""The server side of PMI-1, the text protocol by which the tasks of an MPICH program form one MPI world.

A task writes a line such as `cmd=put key=K value=V` to the descriptor in PMI_FD, and reads one line in reply. The tasks
put their addresses into a table of keys and values, wait for each other at a barrier, and then get the others'.
"""

from collections.abc import Callable, Sequence
from itertools import groupby

LONGEST_VALUE = 1024


class PmiServer:
    """The table and the barrier of one step. `reply` sends a line to the task with a rank."""

    def __init__(self, name: str, ranks_by_node: Sequence[Sequence[int]], reply: Callable[[int, bytes], None]) -> None:
        self._name = name
        self._size = sum(map(len, ranks_by_node))
        self._send = reply
        self._values = {"PMI_process_mapping": _process_mapping(ranks_by_node)}
        self._unread: dict[int, bytes] = {}
        self._at_barrier: list[int] = []
        self._active: set[int] = set()
        """The ranks that have begun to use MPI, and have not finalized."""
        self._ended: list[int] = []
        self.abort_status: int | None = None
        """The status that a task gave to MPI_Abort."""

    def receive(self, rank: int, data: bytes) -> None:
        *lines, self._unread[rank] = (self._unread.get(rank, b"") + data).split(b"\n")
        for line in lines:
            self._handle(rank, dict(word.partition("=")[::2] for word in line.decode("latin-1").split()))

    def note_exit(self, rank: int) -> None:
        self._ended.append(rank)

    def missing_rank(self) -> int | None:
        """Returns a task that has ended although the others need it, so that they would wait for ever."""
        return next((rank for rank in self._ended if rank in self._active or self._at_barrier), None)

    def _reply(self, rank: int, text: str) -> None:
        self._send(rank, f"cmd={text}\n".encode("latin-1"))

    def _handle(self, rank: int, fields: dict[str, str]) -> None:
        match fields.get("cmd"):
            case "init":
                self._active.add(rank)
                status = 0 if fields.get("pmi_version") == "1" else -1
                self._reply(rank, f"response_to_init pmi_version=1 pmi_subversion=1 rc={status}")
            case "get_maxes":
                self._reply(rank, f"maxes rc=0 kvsname_max=256 keylen_max=64 vallen_max={LONGEST_VALUE}")
            case "get_appnum":
                self._reply(rank, "appnum rc=0 appnum=0")
            case "get_my_kvsname":
                self._reply(rank, f"my_kvsname rc=0 kvsname={self._name}")
            case "get_universe_size":
                self._reply(rank, f"universe_size rc=0 size={self._size}")
            case "put":
                self._values[fields.get("key", "")] = fields.get("value", "")
                self._reply(rank, "put_result rc=0 msg=success")
            case "get" if value := self._values.get(fields.get("key", "")):
                self._reply(rank, f"get_result rc=0 msg=success value={value}")
            case "get":
                self._reply(rank, "get_result rc=-1 msg=key_not_found value=unknown")
            case "barrier_in":
                self._at_barrier.append(rank)
                if len(self._at_barrier) == self._size:
                    waiting, self._at_barrier = self._at_barrier, []
                    for one in waiting:
                        self._reply(one, "barrier_out rc=0")
            case "finalize":
                self._active.discard(rank)
                self._reply(rank, "finalize_ack rc=0")
            case "abort":
                status_text = fields.get("exitcode", "").lstrip("-")
                self.abort_status = (int(status_text) % 256 if status_text.isdecimal() else 0) or 1
            case None if "endcmd" in fields:  # The last line of a request to spawn processes.
                self._reply(rank, "spawn_result rc=-1")
            case str(command):
                self._reply(rank, f"{command.removesuffix('_name')}_result rc=-1 msg=not_supported")


def _process_mapping(ranks_by_node: Sequence[Sequence[int]]) -> str:
    """Says which ranks share a node, as blocks of (first node, number of nodes, ranks on each) in the ranks' order.

    It returns nothing if that is too long, and MPICH then compares the tasks' host names.
    """
    places = sorted((rank, node) for node, ranks in enumerate(ranks_by_node) for rank in ranks)
    blocks: list[list[int]] = []
    for node, run in groupby(node for _, node in places):
        length = len(list(run))
        if blocks and blocks[-1][0] + blocks[-1][1] == node and blocks[-1][2] == length:
            blocks[-1][1] += 1
        else:
            blocks.append([node, 1, length])
    text = "(vector," + ",".join(f"({first},{count},{length})" for first, count, length in blocks) + ")"
    return text if len(text) < LONGEST_VALUE // 2 else ""
