"""The client's methods that submit jobs."""

import hashlib
import json
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, Unpack

from refab.calls.files import FileCalls
from refab.calls.usage import UsageCalls
from refab.connection import new_key
from refab.operations import submitting
from refab.signature import with_job_keywords
from refab_common.contracts.base import Reply
from refab_common.contracts.jobs import JobSpec
from refab_common.contracts.requests.scheduler import Submitted, SubmittedBatch
from refab_common.errors import BadInput, RefabError, Unreachable, error_for
from refab_common.job_options.value_types import Word
from refab_common.limits import LARGEST_BODY, MOST_JOBS_IN_A_BATCH

if TYPE_CHECKING:
    from refab.job_keywords import JobKeywords


class PartlySubmitted(RefabError):
    """`Client.submit_many` stopped before its last command. The error that stopped it is this one's `__cause__`.

    `submitted` has the jobs of the first commands, which stay in the queue. Calling again with the same commands and
    this `key` submits only the others.
    """

    code = "partly-submitted"
    submitted: list[Submitted]
    key: str


class SubmitCalls(FileCalls, UsageCalls):
    """The part of `Client` that submits jobs and arrays."""

    @with_job_keywords
    def submit(
        self,
        command: str | Iterable[Word],
        *,
        image: Word | None = None,
        namespace: str | None = None,
        env: Mapping[str, str] | None = None,
        export: str = "all",
        key: str | None = None,
        **options: "Unpack[JobKeywords]",
    ) -> Submitted:
        """Submits a job or an array. The keywords are the options of `refab submit`.

        A command that is one string runs in /bin/sh. A number means MiB for a size, and seconds for a duration.
        """
        (spec,) = self._make_specs("submit", [command], options)
        return self.submit_spec(spec, image=image, namespace=namespace, env=env, export=export, key=key)

    def submit_spec(
        self,
        spec: JobSpec,
        *,
        image: Word | None = None,
        namespace: str | None = None,
        env: Mapping[str, str] | None = None,
        export: str = "all",
        key: str | None = None,
        store_inputs: bool = True,
        id: str | None = None,
    ) -> Submitted:
        """Submits a job or an array that is described by a `JobSpec`.

        `image` is a name in the catalogue, or a file, which is uploaded unless the cluster has it.
        If the job waits for others, the submit side reads that file when the job becomes ready.
        The default `namespace` is REFAB_NAMESPACE, or else your first one.
        Submitting again with the same `key` within an hour gives the same job.
        Without `store_inputs`, the submit side reads the inputs when the job is about to start.
        An `id` is one that `reserve_id` gave.
        """
        spec = self.store_inputs(spec, namespace) if store_inputs else spec
        body, image_file = submitting.make_submission(spec, image, namespace, env, export, key)
        return self._perform(submitting.submit(body | {"id": id}, image_file))

    @with_job_keywords
    def submit_many(
        self,
        commands: Iterable[str | Iterable[Word]],
        *,
        image: Word | None = None,
        namespace: str | None = None,
        env: Mapping[str, str] | None = None,
        export: str = "all",
        key: str | None = None,
        **options: "Unpack[JobKeywords]",
    ) -> list[Submitted]:
        """Submits one job for each command, all with the same options. This is much faster than a loop of `submit`.

        Every command is checked before any is sent. If the cluster refuses one after it has accepted others, or
        stops answering, this raises PartlySubmitted.
        """
        if isinstance(commands, str):
            raise BadInput("submit_many takes a list of commands; use submit for one command")
        specs = self._store_inputs_of_all(self._make_specs("submit_many", commands, options), namespace)
        if not specs:
            return []
        described, image_file = submitting.describe_specs(specs, image)
        shared = submitting.shared_fields(namespace, env, export)
        key = key or new_key()
        prefix = hashlib.sha256(key.encode(errors="surrogatepass")).hexdigest()[:32]
        jobs = [{"spec": spec, "key": f"{prefix}/{position}"} for position, spec in enumerate(described)]
        submitted: list[Submitted] = []
        try:
            for batch in _split_into_batches(jobs):
                reply = self._call_with_image(SubmittedBatch, "/jobs/batch", shared | {"jobs": batch}, image_file)
                submitted += reply.accepted
                if reply.refusal:
                    raise error_for(reply.refusal.code, f"commands[{len(submitted)}]: {reply.refusal.message}")
        except RefabError as error:
            # Without a reply, some jobs of the last batch may have been accepted, so the caller needs the key.
            if not submitted and not isinstance(error, Unreachable):
                raise
            advice = f"to submit only the others, call again with the same commands and key={key!r}"
            partly = PartlySubmitted(f"{len(submitted)} of {len(jobs)} jobs are known to be queued ({error}); {advice}")
            partly.submitted = submitted
            partly.key = key
            raise partly from error
        return submitted

    def _make_specs(
        self, method: str, commands: Iterable[str | Iterable[Word]], given: Mapping[str, Any]
    ) -> list[JobSpec]:
        return self._perform(submitting.make_specs(f"Client.{method}", commands, given))

    def _store_inputs_of_all(self, specs: list[JobSpec], namespace: str | None) -> list[JobSpec]:
        """Reads the inputs once for each program, rather than once for each job."""
        examples = {spec.command[0]: spec for spec in specs}
        digests = {program: self.store_inputs(spec, namespace).stored_inputs for program, spec in examples.items()}
        return [spec.model_copy(update={"stored_inputs": digests[spec.command[0]]}) for spec in specs]

    def _call_with_image(
        self, reply: type[Reply], path: str, body: Mapping[str, Any], image_file: Path | None
    ) -> Reply:
        return self._perform(submitting.call_with_image(reply, path, body, image_file))


def _split_into_batches(jobs: list[dict[str, Any]]) -> list[list[dict[str, Any]]]:
    batches: list[list[dict[str, Any]]] = []
    room = 0
    for job in jobs:
        size = len(json.dumps(job))
        if size > room or len(batches[-1]) == MOST_JOBS_IN_A_BATCH:
            batches.append([])
            room = LARGEST_BODY // 2  # The other half is for the environment.
        batches[-1].append(job)
        room -= size
    return batches
