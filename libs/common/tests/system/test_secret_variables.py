import pytest

from refab_common.system.secret_variables import without_secrets

TOKEN = "0123456789abcdef0123"


@pytest.mark.parametrize(
    "name",
    [
        "REFAB_TOKEN",
        "REFAB_JOIN_TOKEN",
        "REFAB_TOKEN_FILE",
        "REFAB_NATS_URL",
        "REFAB_NATS_CREDENTIALS",
        "REFAB_NATS_ISSUER",
        "REFAB_DATABASE_URL",
        "REFAB_SCHEDULER_PASSWORD",
        "REFAB_TLS_KEY",
        "REFAB_FILE_STORE",
    ],
)
def test_a_secret_is_known_by_its_name(name):
    assert without_secrets({name: "x", "A": "x"}) == {"A": "x"}


def test_a_secret_is_known_by_its_value():
    variables = {"REFAB_TOKEN": TOKEN, "HEADER": f"Bearer {TOKEN}", "REFAB_NEW": "amqp://me:pw@host", "A": "b"}
    assert without_secrets(variables) == {"A": "b"}


def test_settings_and_the_users_own_secrets_pass():
    variables = {
        "REFAB_URL": "https://head:8400",
        "REFAB_TLS_CA": "/etc/refab/ca.pem",
        "REFAB_CREDENTIAL_INTERVAL": "1s",
        "HF_TOKEN": TOKEN,
        "KEYS": "/etc/refab/tls/server.key:/other",
    }
    assert without_secrets(variables | {"REFAB_TLS_KEY": "/etc/refab/tls/server.key"}) == variables
