"""Opens and closes the node's channels, and answers the gateway's calls to them.

`refab_common.contracts.requests.channels` says what a channel is. A *runner* is the launcher of one allocation.
"""

import asyncio
import hmac
import json
import logging
import os
import socket
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from typing import Annotated

from nacl.exceptions import CryptoError
from pydantic import Field, TypeAdapter

from refab_common.bus.encryption import KeyPair
from refab_common.contracts.base import Done, Model
from refab_common.contracts.requests import channels
from refab_common.contracts.requests.channels import IDLE_SECONDS, Call, EncryptedCall, EncryptedReply, ExecCommand
from refab_common.errors import NotFound, RefabError, Refused
from refab_common.escaped_bytes import restore_bytes
from refab_common.system.sockets import socket_folder
from refab_common.system.threads import Result, in_thread, in_thread_as
from refab_common.system.unix_users import choose_user
from refab_worker.channels import ports
from refab_worker.channels.channel import Channel, ExecChannel, PortChannel
from refab_worker.execution.launcher_pool import LauncherPool
from refab_worker.execution.runner import AllocationRunner, RunnerContext
from refab_worker.launcher.exec_commands import ExecRequest
from refab_worker.staging.manager import StagingManager

CHANNELS_PER_JOB = 256
LAUNCHER_SECONDS = 10.0
"""How long a launcher may take to start a command."""

log = logging.getLogger(__name__)


@cache
def _calls() -> TypeAdapter[Call]:
    return TypeAdapter(Annotated[Call, Field(discriminator="kind")])


@dataclass
class _Entry:
    job: str
    owner: str
    channel: asyncio.Task[Channel]
    """The task that opens the channel. A repeated call to open it waits for the same task."""
    idle_timer: asyncio.TimerHandle | None = None


class ChannelManager:
    """The owner of the node's channels. They last only as long as this process.

    A channel outlives its job, so that the client can read the rest. It ends when its client closes it or falls silent.
    """

    def __init__(self, context: RunnerContext, launchers: LauncherPool, staging: StagingManager) -> None:
        self.keys = KeyPair()
        self._context = context
        self._launchers = launchers
        self._staging = staging
        self._id_secret = os.urandom(32)
        self._entries: dict[str, _Entry] = {}

    def close(self) -> None:
        for id in list(self._entries):
            self._close(id)

    async def answer(self, request: EncryptedCall) -> EncryptedReply:
        try:
            call = _calls().validate_json(self.keys.decrypt(request.data, request.sender_key))
        except CryptoError:
            raise NotFound(
                f"the worker on {self._context.node} has restarted, which ends all commands and forwarded connections "
                "in its jobs; start yours again"
            ) from None
        return EncryptedReply(data=self.keys.encrypt(await self._answer(call), request.sender_key))

    async def _answer(self, call: Call) -> Model:
        if isinstance(call, channels.ListPorts):
            found = await self._as_jobs_user(call, ports.listening_ports)
            return channels.ListeningPorts(ports=tuple(found))
        if isinstance(call, channels.OpenChannel):
            return channels.OpenedChannel(id=await self._open_once(call))
        entry = self._entries.get(call.channel)
        if entry and entry.owner != call.caller:
            entry = None
        if isinstance(call, channels.CloseChannel):
            if entry:
                self._close(call.channel)
            return Done()
        if not entry:
            raise NotFound(f"the channel has been closed, as happens after {IDLE_SECONDS:g} s without a request")
        self._restart_idle_timer(call.channel)
        channel = entry.channel.result()
        return await (channel.read(call.sequence) if call.kind == "read" else channel.write(call.input))

    def _restart_idle_timer(self, id: str) -> None:
        entry = self._entries[id]
        if entry.idle_timer:
            entry.idle_timer.cancel()
        entry.idle_timer = asyncio.get_running_loop().call_later(IDLE_SECONDS, self._close, id)

    def _close(self, id: str) -> None:
        if entry := self._entries.pop(id, None):
            if entry.idle_timer:
                entry.idle_timer.cancel()
            if not entry.channel.cancel() and not entry.channel.exception():
                entry.channel.result().close()

    # Opening

    async def _open_once(self, call: channels.OpenChannel) -> str:
        """Returns the channel's id, which cannot be guessed, and is the same for a repeated call."""
        id = hmac.digest(self._id_secret, f"{call.owner} {call.job} {call.key}".encode(), "sha256").hex()[:32]
        if id not in self._entries:
            if sum(entry.job == call.job for entry in self._entries.values()) >= CHANNELS_PER_JOB:
                raise Refused(f"job {call.job} has {CHANNELS_PER_JOB} commands and connections open; close some")
            self._entries[id] = _Entry(call.job, call.owner, asyncio.create_task(self._open(call)))
        self._restart_idle_timer(id)
        try:
            await asyncio.shield(self._entries[id].channel)
        except RefabError:
            self._close(id)
            raise
        return id

    async def _open(self, call: channels.OpenChannel) -> Channel:
        if not isinstance(call.target, ExecCommand):
            return PortChannel(await self._as_jobs_user(call, ports.connect, call.job, call.target))
        channel = await self._exec(call.job, call.target)
        log.info("%s has started a command in job %s", call.owner, call.job)
        return channel

    def _running(self, job: str) -> tuple[AllocationRunner, int]:
        """Returns the job's runner and ticket."""
        runner = self._launchers.runner_of(job)
        if not (runner and (current := runner.journal.current)):
            raise Refused(f"the command of job {job} is not running on {self._context.node}; see `refab why {job}`")
        if self._staging.is_in_detached_container(runner.name, current.ticket):
            raise Refused(
                f"job {job} runs in a Docker or Podman container, whose processes the worker did not start; "
                "only Apptainer containers can be entered"
            )
        if not runner.connection.pid:
            raise Refused(f"the worker on {self._context.node} has not reconnected to job {job} since it restarted")
        return runner, current.ticket

    async def _as_jobs_user(self, call: channels.JobCall, work: Callable[..., Result], *args: object) -> Result:
        """Calls `work` with the launcher's pid. Root in a container may not look at another user's open files."""
        runner, ticket = self._running(call.job)
        user = await in_thread(choose_user, call.unix_user, self._context.allow_root_jobs)
        result = await in_thread_as(user, work, runner.connection.pid, *args)
        # The launcher may have gone on to another job, whose ports those would be.
        self._launchers.read_journal(runner)
        if self._running(call.job) != (runner, ticket):
            raise Refused(f"job {call.job} has just been restarted")
        return result

    async def _exec(self, job: str, target: ExecCommand) -> Channel:
        runner, ticket = self._running(job)
        if not runner.connection.can_exec:
            raise Refused(f"job {job} was started before its worker was upgraded, so no command can be run in it")
        address = socket_folder(self._context.folder) / f"exec-{os.urandom(8).hex()}"
        replaced_words = self._staging.wrapped_words(runner.name, ticket)
        command = list(map(restore_bytes, target.command))
        request = ExecRequest(str(address), command, replaced_words, target.size, target.term)
        try:
            with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as listener:
                listener.bind(request.address)
                listener.listen()
                runner.connection.order("exec", ticket, request._asdict())
                return ExecChannel(*await in_thread(_accept_supervisor, listener, job))
        finally:
            address.unlink(missing_ok=True)


def _accept_supervisor(listener: socket.socket, job: str) -> tuple[int, list[int]]:
    """Returns the descriptors of the supervisor's socket and of the command's streams. This call blocks."""
    reason = "its launcher did not start it; the worker's log may say more"
    listener.settimeout(LAUNCHER_SECONDS)
    with suppress(OSError), listener.accept()[0] as supervisor:
        supervisor.settimeout(LAUNCHER_SECONDS)
        message, streams, _, _ = socket.recv_fds(supervisor, 4096, 3)
        if streams:
            for stream in streams:
                os.set_inheritable(stream, False)
            return supervisor.detach(), streams
        if message:
            reason = json.loads(message)["refused"]
    raise Refused(f"cannot run a command in job {job}: {reason}")
