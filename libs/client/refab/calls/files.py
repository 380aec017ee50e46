"""Adds the client's methods that move a job's files between this machine and the cluster's file store."""

import os
from pathlib import Path

from refab.calls.attempts import AttemptCalls
from refab.connection import CALL_RETRY_TIMEOUT
from refab.replies import StoredFile
from refab_common.contracts.files import Listing
from refab_common.contracts.jobs import JobSpec
from refab_common.contracts.requests.accelerator import Files
from refab_common.errors import BadInput, Refused
from refab_common.escaped_bytes import restore_bytes
from refab_common.job_options.value_types import JobOrId
from refab_common.system.listings import PathPlaceholders, StoredContent, Unpacking, explaining, find_inputs, pack

DIGESTS_PER_CALL = 1000


class FileCalls(AttemptCalls):
    """The part of `Client` that uploads a job's inputs and downloads its outputs."""

    def store_inputs(self, spec: JobSpec) -> JobSpec:
        """Stores the program and the inputs as they are now, and returns a spec that refers to them.

        `submit_spec` calls this unless it is told not to. Only files that the store lacks are sent. A spec that waits
        for other jobs is returned unchanged, because they may still make its inputs. The submit side then reads those
        when the job is about to start, as it always does for inputs with a placeholder.
        """
        without_placeholders = [one for one in spec.all_inputs if one.is_fixed]
        if spec.stored_inputs or spec.after or not without_placeholders:
            return spec
        content = pack(find_inputs(spec, without_placeholders, PathPlaceholders()))
        self._store_missing(content)
        return spec.model_copy(update={"stored_inputs": content.digest})

    def _store_missing(self, content: StoredContent) -> None:
        """Uploads those of the files that the store lacks, and likewise their *listing*, which names them by digest."""
        digests = [*content.files, content.digest]
        for start in range(0, len(digests), DIGESTS_PER_CALL):
            asked = {"digests": digests[start : start + DIGESTS_PER_CALL]}
            for digest in self._call(Files, "/job-files/missing", asked).digests:
                self._store(digest, content.files.get(digest) or content.listing)

    def _store(self, digest: str, content: Path | bytes) -> None:
        if isinstance(content, bytes):
            self._transport.call("POST", "/job-files", content, retry_timeout=CALL_RETRY_TIMEOUT)
            return
        with explaining("read"):
            file = content.open("rb")
        with file:
            reply = self._transport.call("POST", "/job-files", file, retry_timeout=CALL_RETRY_TIMEOUT)
        if StoredFile.model_validate_json(reply).digest != digest:
            raise BadInput(f"{content} changed while it was being stored; submit again when it is finished")

    def fetch(self, id: JobOrId, folder: str | os.PathLike[str] = ".", checkpoint: bool = False) -> list[str]:
        """Writes a job's stored outputs, or its last checkpoint, into a folder. Returns the files' paths in it."""
        job = self._get_job(id)
        stored = (attempt.checkpoint if checkpoint else attempt.outputs for attempt in reversed(job.attempts))
        if not (digest := next(filter(None, stored), None)):
            advice = "name one job of the array" if job.counts else f"it is {job.state}"
            raise Refused(f"job {job.id} has stored no {'checkpoint' if checkpoint else 'outputs'}; {advice}")
        listing = Listing.model_validate_json(b"".join(self._transport.chunks(f"/jobs/{job.id}/files/{digest}")))
        with Unpacking(Path(folder), durable=True) as unpacking:
            for entry in listing.entries:
                unpacking.add(entry, self._transport.chunks(f"/jobs/{job.id}/files/{entry.digest}"))
            unpacking.finish()
        return [restore_bytes(entry.path) for entry in listing.entries if entry.digest]
