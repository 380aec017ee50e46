"""The client's methods that submit jobs."""

import hashlib
import json
import os
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, Unpack

from refab.calls.files import FileCalls
from refab.calls.usage import UsageCalls, is_auto
from refab.signature import with_job_keywords
from refab.submission import choose_image, choose_namespace, make_environment, make_spec
from refab_common.contracts.base import Reply
from refab_common.contracts.jobs import JobSpec
from refab_common.contracts.requests.scheduler import Submitted, SubmittedBatch
from refab_common.errors import BadInput, NotFound, RefabError, Unreachable, error_for
from refab_common.job_option_table import options_in
from refab_common.job_options.value_types import Word
from refab_common.limits import LARGEST_BODY, MOST_JOBS_IN_A_BATCH

if TYPE_CHECKING:
    from refab.job_keywords import JobKeywords

_JOB_KEYWORDS = {option.keyword for option in options_in("python")}


class PartlySubmitted(RefabError):
    """`Client.submit_many` stopped before its last command. The error that stopped it is this one's `__cause__`.

    `submitted` has the jobs of the first commands, which stay in the queue. Calling again with the same commands and
    this `key` submits only the others.
    """

    code = "partly-submitted"
    submitted: list[Submitted]
    key: str


class SubmitCalls(FileCalls, UsageCalls):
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
        spec = self.store_inputs(spec) if store_inputs else spec
        body, image_file = make_submission(spec, image, namespace, env, export, key)
        return self._call_with_image(Submitted, "/jobs", body | {"id": id}, image_file)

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
        specs = self._store_inputs_of_all(self._make_specs("submit_many", commands, options))
        if not specs:
            return []
        described, image_file = _describe(specs, image)
        shared = _shared_fields(namespace, env, export)
        key = key or _new_key()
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
            partly.submitted, partly.key = submitted, key
            raise partly from error
        return submitted

    def _make_specs(
        self, method: str, commands: Iterable[str | Iterable[Word]], given: Mapping[str, Any]
    ) -> list[JobSpec]:
        # Some options are iterables, and every command needs all their values.
        options: dict[str, Any] = {
            keyword: list(value) if isinstance(value, Iterator) else value for keyword, value in given.items()
        }
        if unknown := options.keys() - _JOB_KEYWORDS:
            raise TypeError(f"Client.{method}() got an unexpected keyword argument {min(unknown)!r}")
        if has_auto_memory := is_auto(options.get("memory")):
            del options["memory"]
        if options.get("terminal"):
            options["rerun"] = False
        specs: list[JobSpec] = []
        for command in commands:
            try:
                specs.append(make_spec(None, command, **options))
            except BadInput as error:
                raise BadInput(f"commands[{len(specs)}]: {error}" if specs else error) from None
        return self._with_suggested_memory_for_all(specs) if has_auto_memory else specs

    def _with_suggested_memory_for_all(self, specs: list[JobSpec]) -> list[JobSpec]:
        """The specs differ only in their commands, so one suggestion serves all that run the same program."""
        examples = {spec.command[0]: spec for spec in specs}
        sizes = {program: self.with_suggested_memory(spec).memory_bytes for program, spec in examples.items()}
        return [spec.model_copy(update={"memory_bytes": sizes[spec.command[0]]}) for spec in specs]

    def _store_inputs_of_all(self, specs: list[JobSpec]) -> list[JobSpec]:
        """Reads the inputs once for each program, rather than once for each job."""
        examples = {spec.command[0]: spec for spec in specs}
        digests = {program: self.store_inputs(spec).stored_inputs for program, spec in examples.items()}
        return [spec.model_copy(update={"stored_inputs": digests[spec.command[0]]}) for spec in specs]

    def _call_with_image(self, reply: type[Reply], path: str, body: object, image_file: Path | None) -> Reply:
        """Sends a submission, and uploads the image's file only if the gateway says that it lacks it."""
        try:
            return self._call(reply, path, body)
        except NotFound:
            if image_file is None:
                raise
        self._upload(image_file)
        return self._call(reply, path, body)


def make_submission(
    spec: JobSpec,
    image: Word | None,
    namespace: str | None,
    env: Mapping[str, str] | None,
    export: str,
    key: str | None,
) -> tuple[dict[str, Any], Path | None]:
    """Returns the body of a request that submits one job or array, and the image's file if it has one."""
    (described,), image_file = _describe([spec], image)
    return _shared_fields(namespace, env, export) | {"spec": described, "key": key or _new_key()}, image_file


def _describe(specs: list[JobSpec], image: Word | None) -> tuple[list[dict[str, Any]], Path | None]:
    """Returns the specs, which share their image, as the gateway takes them, and the image's file if it has one."""
    left_out = {"image_path"} if image is not None else None
    choice, file = choose_image(specs[0], image)
    fields = (spec.model_dump(mode="json", exclude_defaults=True, exclude=left_out) for spec in specs)
    return [one | {"image": choice} for one in fields], file


def _shared_fields(namespace: str | None, env: Mapping[str, str] | None, export: str) -> dict[str, Any]:
    return {"namespace": choose_namespace(namespace), "environment": make_environment(env, export)}


def _new_key() -> str:
    return os.urandom(16).hex()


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
