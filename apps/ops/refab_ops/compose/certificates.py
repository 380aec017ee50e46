"""A deployment's own certificate authority, and the certificates of its servers. The `openssl` program makes them."""

import ipaddress
import secrets
import ssl
import subprocess
from collections.abc import Iterable
from pathlib import Path

from refab_common.errors import RefabError

AUTHORITY_DAYS, SERVER_DAYS, RENEWAL_DAYS = 3650, 365, 30

_AUTHORITY = """[req]
distinguished_name = name
x509_extensions = extensions
[name]
[extensions]
basicConstraints = critical, CA:TRUE
keyUsage = critical, keyCertSign, cRLSign
subjectKeyIdentifier = hash
"""
# NATS servers are each other's clients too.
_SERVER = """basicConstraints = CA:FALSE
keyUsage = critical, digitalSignature
extendedKeyUsage = serverAuth, clientAuth
subjectKeyIdentifier = hash
authorityKeyIdentifier = keyid
subjectAltName = {names}
"""


def ensure_certificate(folder: Path, server: str, hosts: Iterable[str]) -> None:
    """Leaves SERVER.pem and SERVER.key. The key stays through a renewal, so the two always match."""
    _ensure_authority(folder)
    names = ", ".join(f"{'IP' if _is_address(host) else 'DNS'}:{host}" for host in dict.fromkeys((server, *hosts)))
    wanted, issued_for = _SERVER.format(names=names), folder / f"{server}.cnf"
    if _ensure_key(folder, server) and issued_for.exists() and issued_for.read_text() == wanted:
        lasts = _passes(folder, f"x509 -in {server}.pem -noout -checkend {RENEWAL_DAYS * 86400}")
        if lasts and _passes(folder, f"verify -CAfile ca.pem {server}.pem"):
            return
    (folder / f"{server}.pem").unlink(missing_ok=True)
    issued_for.write_text(wanted)
    request = _openssl(folder, f"req -new -config ca.cnf -key {server}.key -subj /CN={server}")
    signing = f"-CA ca.pem -CAkey ca.key -set_serial {secrets.randbits(127)} -days {SERVER_DAYS}"
    _openssl(folder, f"x509 -req {signing} -extfile {server}.cnf -out {server}.pem", request)


def ends_at(certificate: Path) -> float:
    line = _openssl(certificate.parent, f"x509 -in {certificate.name} -noout -enddate")
    return ssl.cert_time_to_seconds(line.strip().removeprefix("notAfter="))


def _ensure_authority(folder: Path) -> None:
    folder.mkdir(mode=0o700, exist_ok=True)
    (folder / "ca.cnf").write_text(_AUTHORITY)
    if not (folder / "ca.pem").exists():
        _ensure_key(folder, "ca")
        subject = f"/CN=Refab-{secrets.token_hex(4)}"
        _openssl(
            folder, f"req -x509 -new -config ca.cnf -key ca.key -subj {subject} -days {AUTHORITY_DAYS} -out ca.pem"
        )


def _ensure_key(folder: Path, name: str) -> bool:
    """Whether it was there."""
    if (key := folder / f"{name}.key").exists():
        return True
    text = _openssl(folder, "genpkey -algorithm EC -pkeyopt ec_paramgen_curve:P-256")
    key.touch(0o600)
    key.write_text(text)
    return False


def _openssl(folder: Path, arguments: str, given: str = "") -> str:
    try:
        command = ["openssl", *arguments.split()]
        return subprocess.run(command, cwd=folder, input=given, capture_output=True, text=True, check=True).stdout
    except FileNotFoundError:
        raise RefabError("TLS needs the `openssl` program; install it") from None
    except subprocess.CalledProcessError as error:
        raise RefabError(f"`openssl {arguments}` failed in {folder}: {error.stderr.strip()}") from None


def _passes(folder: Path, check: str) -> bool:
    try:
        _openssl(folder, check)
    except RefabError:
        return False
    return True


def _is_address(host: str) -> bool:
    try:
        ipaddress.ip_address(host)
    except ValueError:
        return False
    return True
