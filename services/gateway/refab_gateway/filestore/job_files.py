"""Answers the requests on the bus with which a worker stores a job's files, in pieces."""

from refab_common.bus.long_operations import LongOperations
from refab_common.contracts.requests.accelerator import Files
from refab_common.contracts.transfers import FindMissingFiles, OperationStatus, WriteFile
from refab_gateway.filestore.store import FileStore


async def find_missing(files: FileStore, query: FindMissingFiles) -> Files:
    return Files(digests=await files.missing_job_files(query.digests))


async def receive_piece(files: FileStore, operations: LongOperations, piece: WriteFile) -> OperationStatus:
    if piece.offset + len(piece.data) < piece.size:
        await files.write_piece(piece)
        return OperationStatus()
    # After the last piece the whole file is hashed and copied, which can take longer than a request may.
    # `operations` therefore runs it in the background, and the worker repeats its request until it is done.
    return await operations.run(piece.upload, lambda: files.write_piece(piece))
