"""Adds the client's methods that let hosts and observers on to the bus, and take them off it."""

from urllib.parse import urlsplit

from refab.connection import Connection, new_key, path_segment
from refab_common.contracts.api.hosts import (
    AddedObserver,
    Joined,
    Joining,
    JoinToken,
    NewObserver,
    Observer,
    Observers,
    TokenWish,
    WorkerCredential,
    WorkerCredentials,
)
from refab_common.contracts.api.hosts import GatewayHost as GatewayHost  # Programs may import it from here.
from refab_common.contracts.base import Done
from refab_common.validation import checked


class HostCalls(Connection):
    """The part of `Client` that is about credentials for the bus."""

    def join_token(self, valid_for: str | float = "15m", hosts: int = 1, submit_side: bool = False) -> JoinToken:
        """Makes a token with which up to `hosts` machines can join the cluster as workers."""
        wanted = checked(TokenWish, valid_for=valid_for, hosts=hosts, submit_side=submit_side)
        return self._call(JoinToken, "/join-tokens", wanted.model_dump())

    def join(self, node: str, public_key: str, proof: str, restricted: bool = False) -> Joined:
        """Enrols this host. The client's token must be a join token, and the request is not retried.

        `public_key` is that of a key pair that the host has made, and `proof` is the token signed with that pair.
        A `restricted` credential reads only the events of its own node.
        """
        joining = checked(Joining, node=node, public_key=public_key, proof=proof, host=urlsplit(self.url).hostname)
        # An earlier gateway would refuse an unknown field of the body, but it ignores the query string.
        path = "/join?restricted=true" if restricted else "/join"
        return self._call(Joined, path, joining.model_dump(), retry_timeout=0)

    def worker_credentials(self) -> list[WorkerCredential]:
        """Lists the workers, and whether each one's credential is restricted to its own node's events."""
        return list(self._call(WorkerCredentials, "/worker-credentials").workers)

    def remove_node(self, name: str) -> None:
        """Cuts the node off the bus and forgets it. Its running jobs are lost, and run again elsewhere."""
        self._call(Done, f"/nodes/{path_segment(name)}/remove", {})

    def observers(self) -> list[Observer]:
        return list(self._call(Observers, "/observers").observers)

    def add_observer(self, name: str, valid_for: str | float | None = None) -> AddedObserver:
        host = urlsplit(self.url).hostname
        new = checked(NewObserver, name=name, valid_for=valid_for, key=new_key(), host=host)
        return self._call(AddedObserver, "/observers", new.model_dump())

    def remove_observer(self, name: str) -> None:
        self._call(Done, f"/observers/{path_segment(name)}/remove", {})
