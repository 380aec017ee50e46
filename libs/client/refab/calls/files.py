"""Adds the client's methods that move a job's files between this machine and the cluster's file store."""

import os
from pathlib import Path

from refab.calls.attempts import AttemptCalls
from refab.operations import submitting
from refab_common.contracts.files import Listing
from refab_common.contracts.jobs import JobSpec
from refab_common.errors import Refused
from refab_common.escaped_bytes import restore_bytes
from refab_common.job_options.value_types import JobOrId
from refab_common.system.listings import Unpacking


class FileCalls(AttemptCalls):
    """The part of `Client` that uploads a job's inputs and downloads its outputs."""

    def store_inputs(self, spec: JobSpec, namespace: str | None = None) -> JobSpec:
        """Stores the program and the inputs as they are now, and returns a spec that refers to them.

        `submit_spec` calls this unless it is told not to. Only files that the store lacks are sent. A spec that waits
        for other jobs is returned unchanged, because they may still make its inputs. The submit side then reads those
        when the job is about to start, as it always does for inputs with a placeholder. The files count against
        the limit on stored bytes of `namespace`, which has the same default as for a submission.
        """
        return self._perform(submitting.store_inputs(spec, namespace))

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
