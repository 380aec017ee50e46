"""One pool's provider, and its pilots' files. Calls here block."""

import os
import re
import shlex
import shutil
import sys
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path

from refab_common.bus.join_tokens import JoinTokenClaims
from refab_common.contracts.pools import Pool
from refab_common.errors import BadInput
from refab_provisioner.domain.records import Submit, Withdraw
from refab_provisioner.provider import MOST_ERROR_TEXT, SCRIPT_NAME, Listing, Request, check_provider, open_provider

LONGEST_QUEUE_WAIT = 30 * 86400

# The shell stays, to leave word of the end for sites that forget a job at once. It passes a stop on to the worker.
SCRIPT = """\
#!/bin/sh
exec >>{log} 2>&1
began=$(date +%s)
trap {farewell} EXIT
set -e
{trust}
{setup}
set +e
REFAB_JOIN_TOKEN={token} {refab} worker {options} --walltime $(({walltime} - $(date +%s) + began)) &
worker=$!
trap 'kill $worker' TERM INT
until wait $worker; status=$?; ! kill -0 $worker 2>/dev/null; do :; done
exit $status
"""

# Not every site hands on the submitter's variables, or sees its files. A TMPDIR that it hands on may not exist there.
TRUST = """\
refab_ca=$(mktemp 2>/dev/null || TMPDIR=/tmp mktemp)
printf '%s\\n' {certificates} >"$refab_ca"
export REFAB_TLS_CA="$refab_ca"
"""
CERTIFICATE = re.compile(r"-----BEGIN [A-Z0-9 ]*CERTIFICATE-----[^-]+-----END [A-Z0-9 ]*CERTIFICATE-----")


class Site:
    def __init__(
        self, pool: Pool, home: Path, secret: Callable[[], str], addresses: Sequence[str], authority: Path | None = None
    ) -> None:
        self._pool, self._secret, self._addresses = pool, secret, pool.addresses or addresses
        self._folder = Path(pool.folder or home / "pilots", pool.name)
        self._provider, self._authority = open_provider(pool, self._folder), authority

    def check(self) -> None:
        check_provider(self._provider)
        self._secret()  # Without it, no worker could join.
        self._trust()
        if not self._addresses:
            raise BadInput("pilots would not know where the gateway is; give --address, or set REFAB_JOIN_URLS")
        if self._pool.folder and not (os.path.isdir(self._pool.folder) and os.access(self._pool.folder, os.W_OK)):
            raise BadInput(f"{self._pool.folder} is not a folder that the provisioner can write to")

    def submit(self, order: Submit) -> None:
        (folder := self._folder / order.pilot).mkdir(mode=0o700, parents=True)  # The script holds the token.
        request = Request(order.pilot, order.nodes, order.walltime, folder / SCRIPT_NAME, folder / "log")
        request.script.write_text(self._script(request))
        request.script.chmod(0o700)
        self._provider.submit(request)

    def _trust(self) -> str:
        """Only the certificates travel, since the authority's file may hold its key too."""
        if not self._authority:
            return "refab_ca="
        with suppress(OSError):
            if certificates := CERTIFICATE.findall(self._authority.read_text(errors="replace")):
                return TRUST.format(certificates=shlex.join(certificates))
        raise BadInput(f"the provisioner's REFAB_TLS_CA, {self._authority}, is not a readable certificate")

    def _script(self, request: Request) -> str:
        pool = self._pool
        options = [f"--join={address}" for address in self._addresses]
        if pool.idle_seconds:
            options.append(f"--idle-timeout={pool.idle_seconds:f}")
        if pool.cluster:
            options.append(f"--cluster={pool.cluster}")
        if not self._provider.tells_size:
            options += [f"--cpus={pool.cpus}", f"--memory={pool.memory}B"]
        farewell = f'echo $? >>{shlex.quote(str(request.log.with_name("exits")))}; rm -f "$refab_ca"'
        return SCRIPT.format(
            log=shlex.quote(str(request.log)),
            farewell=shlex.quote(farewell),
            trust=self._trust(),
            setup=pool.setup,
            token=JoinTokenClaims(int(time.time() + LONGEST_QUEUE_WAIT), request.name).token(self._secret()),
            refab=pool.refab or shlex.join([sys.executable, "-P", "-m", "refab_cli"]),
            options=shlex.join(options),
            walltime=int(request.walltime),
        )

    def list(self, prefix: str, nodes: dict[str, int]) -> Listing:
        """`nodes` has the size of each pilot that is expected."""
        listing = {name: news for name, news in self._provider.list().items() if name.startswith(prefix)}
        for name, count in nodes.items():
            state, word = listing.get(name, ("ended", ""))
            if state == "ended" and len(exits := self.exits(name)) >= count:
                listing[name] = (state, ", ".join(filter(None, (word, f"exit status {exits[0]}"))))
        return {name: (state, printable(word)) for name, (state, word) in listing.items()}

    def exits(self, pilot: str) -> Sequence[str]:
        """The status of its script on each node where that has ended."""
        try:
            return (self._folder / pilot / "exits").read_text(errors="replace").split()
        except OSError:
            return ()

    def withdraw(self, order: Withdraw) -> str:
        """Returns the end of what the pilot printed."""
        with suppress(*[Exception] * order.regardless):
            self._provider.cancel(order.pilot)
        said, folder = b"", self._folder / Path(order.pilot).name
        with suppress(OSError), (folder / "log").open("rb") as log:
            log.seek(max(0, log.seek(0, os.SEEK_END) - MOST_ERROR_TEXT))
            said = log.read()
        # The latest is kept for a closer look.
        with suppress(OSError):
            (folder / "log").replace(self._folder / "last.log")
        shutil.rmtree(folder, ignore_errors=True)
        return printable(said.decode(errors="replace").strip())


def printable(text: str) -> str:
    """Fit for a database and a message."""
    return text[-MOST_ERROR_TEXT:].replace("\0", "").encode(errors="replace").decode()
