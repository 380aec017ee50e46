"""A provider that submits pilots as jobs of another Refab cluster, with which it need share no folder."""

import json
import sys
from pathlib import Path
from typing import Any

from refab_common.errors import BadInput
from refab_provisioner.domain.records import SiteState
from refab_provisioner.provider import SCRIPT_NAME, Listing, Provider, Request, SiteError, run

CONNECTION_OPTIONS = ("url", "token-file", "tls-ca")
SUBMIT_OPTIONS = ("namespace", "priority", "require", "prefer", "tolerate", "reservation", "gpu-model", "conda")
"""These are passed on to `refab submit`."""
ENDED_PILOTS_LISTED_FOR = "1h"

# The other cluster's variables, such as its address and the job's token, must not reach our worker or our jobs.
START = f"unset $(env | sed -n 's/^\\(REFAB_[A-Z0-9_]*\\)=.*/\\1/p'); exec sh {SCRIPT_NAME}"


class RefabProvider(Provider):
    """The provider that runs the `refab` command as a user of the other cluster. It finds its pilots by their names."""

    shares_files = False

    def check(self) -> None:
        options = self.pool.options
        known = (*CONNECTION_OPTIONS, *SUBMIT_OPTIONS)
        if unknown := options.keys() - known:
            raise BadInput(f"the refab provider has no option {min(unknown)}; it has {', '.join(known)}")
        if not (options.get("url") and options.get("token-file")):
            raise BadInput("name the other cluster and your token for it with --option url=... --option token-file=...")
        if self.pool.fpgas:
            raise BadInput("the other cluster programs its own FPGAs, so a pilot cannot have any; leave out --fpgas")
        if self.pool.folder:
            raise BadInput("the refab provider sends each pilot its script, and needs no shared folder; leave it out")
        try:
            role = self._ask("whoami")["user"]["role"]
        except SiteError as error:
            raise BadInput(f"the cluster at {options['url']} cannot be used: {error}") from None
        if role == "viewer":
            raise BadInput(f"the token in {options['token-file']} is a viewer's, and cannot submit jobs")

    def submit(self, request: Request) -> None:
        pool = self.pool
        options = {key: value for key, value in pool.options.items() if key in SUBMIT_OPTIONS} | {
            "name": request.name,
            "cpus": pool.cpus,
            "memory": f"{pool.memory}B",
            "gpus": pool.gpus,
            "time": f"{request.walltime:f}s",
            "input": f"{request.script}::{SCRIPT_NAME}",
            "export": "none",
        }
        flags = [f"--{key}={value}" for key, value in options.items()]
        # A pilot's token admits one worker, so a second attempt could not join.
        self._run("submit", *flags, "--no-rerun", "--", "sh", "-c", START)

    def list(self) -> Listing:
        jobs = self._own_jobs(f"--active-since={ENDED_PILOTS_LISTED_FOR}")
        return {job["name"]: (_state_of(job), (job["reason"] or {}).get("message", job["state"])) for job in jobs}

    def cancel(self, name: str) -> None:
        if unfinished := self._own_jobs(f"--name={name}", "--state=pending,running,held"):
            self._run("cancel", *(job["id"] for job in unfinished))

    def fetch_log(self, name: str) -> str:
        return "".join(self._run("logs", job["id"]) for job in self._own_jobs(f"--name={name}") if job["attempts"])

    def _own_jobs(self, *filters: str) -> Any:
        """Another user of that cluster could give a job the name of a pilot."""
        return self._ask("jobs", f"--user={self._ask('whoami')['user']['name']}", *filters)

    def _ask(self, *words: str) -> Any:
        return json.loads(self._run(*words, "--json"))

    def _run(self, *words: str) -> str:
        options = self.pool.options
        try:
            token = Path(options["token-file"]).read_text().strip()
        except (OSError, ValueError) as error:
            raise SiteError(f"the provisioner cannot read the token: {error}") from None
        if not token:
            raise SiteError(f"{options['token-file']} is empty")
        variables = {"REFAB_URL": options["url"], "REFAB_TOKEN": token, "REFAB_TLS_CA": options.get("tls-ca", "")}
        return run(sys.executable, "-P", "-m", "refab_cli", *words, variables=variables, name=f"refab {words[0]}")


def _state_of(job: dict[str, Any]) -> SiteState:
    """A held job counts as ended, since nobody may come to release it."""
    return "queued" if job["state"] == "pending" else "running" if job["state"] == "running" else "ended"
