"""The gateway believes a worker's JWT only if the cluster signed it and the sender has its key."""

import pytest

from refab_common.bus.credentials import Key
from refab_common.bus.issuer import Issuer
from refab_common.errors import Refused

ISSUER = Issuer(b"a" * 32)
KEY = Key.make()


@pytest.mark.parametrize("restricted", [False, True])
def test_a_workers_jwt_is_read_back(restricted):
    jwt = ISSUER.user_jwt("submit-side", "Lab.1", KEY.public, 10, 20, restricted)
    assert ISSUER.verify_worker(jwt, KEY.sign(jwt.encode())) == ("submit-side", "Lab~1", KEY.public, 10, 20, restricted)


@pytest.mark.parametrize(
    ("jwt", "signer"),
    [
        (ISSUER.user_jwt("worker", "n1", KEY.public), Key.make()),
        (ISSUER.user_jwt("observer", "n1", KEY.public), KEY),
        (Issuer(b"b" * 32).user_jwt("worker", "n1", KEY.public), KEY),
        *((text, KEY) for text in ("", "a", "a.b.c", "é.é.é")),
    ],
    ids=["other-key", "observer", "other-cluster", "empty", "one-part", "short", "not-ascii"],
)
def test_anything_else_is_refused(jwt, signer):
    with pytest.raises(Refused, match="not the credential of a worker of this cluster"):
        ISSUER.verify_worker(jwt, signer.sign(jwt.encode()))
