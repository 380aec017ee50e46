"""Receives jobs' files from workers."""

from refab_common.bus.long_operations import LongOperations
from refab_common.contracts.requests.accelerator import Files
from refab_common.contracts.transfers import FindMissingFiles, OperationStatus, WriteFile
from refab_gateway.filestore.store import FileStore


class JobFileReceiver:
    """Answers the requests on the bus with which a worker stores a job's files, in pieces."""

    def __init__(self, files: FileStore) -> None:
        self._files = files
        self._long_operations = LongOperations()

    async def find_missing(self, query: FindMissingFiles) -> Files:
        return Files(digests=await self._files.missing_job_files(query.digests))

    async def write(self, piece: WriteFile) -> OperationStatus:
        if piece.offset + len(piece.data) < piece.size:
            await self._files.write_piece(piece)
            return OperationStatus()
        # After the last piece the whole file is hashed and copied, which can take longer than a request may.
        return await self._long_operations.run(piece.upload, lambda: self._files.write_piece(piece))
