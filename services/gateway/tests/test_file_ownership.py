import asyncio

import pytest

from refab import BadInput, JobSpec
from refab_common.contracts.api.accounts import User
from refab_gateway.auth.callers import Caller
from refab_gateway.filestore.file_ownership import LARGEST_LISTING, FileOwnership
from refab_gateway.filestore.store import FileStore


def test_a_large_upload_is_not_read_as_a_listing(tmp_path):
    file_ownership, ada, digest = FileOwnership(tmp_path, FileStore(None, tmp_path)), Caller(User(name="ada")), "a" * 64
    with open(tmp_path / "files/jobs" / digest, "wb") as sparse:
        sparse.truncate(LARGEST_LISTING + 1)
    asyncio.run(file_ownership.record_upload(ada, digest))

    with pytest.raises(BadInput, match="over the limit of 256 MiB"):
        asyncio.run(file_ownership.check_inputs(ada, JobSpec(command=["true"], folder="/", stored_inputs=digest)))
