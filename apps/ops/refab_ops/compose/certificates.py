"""Makes a deployment's own certificate authority, and issues and renews the certificates of its servers."""

import ipaddress
import secrets
from collections.abc import Iterable
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import cast

from cryptography import x509
from cryptography.exceptions import InvalidSignature, UnsupportedAlgorithm
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec, rsa
from cryptography.hazmat.primitives.asymmetric.types import CertificateIssuerPrivateKeyTypes as PrivateKey
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

from refab_common.errors import RefabError
from refab_common.system.atomic_files import write_atomically
from refab_ops.compose.deployment import RENEWAL_DAYS

AUTHORITY_DAYS = 3650
SERVER_DAYS = 365

_KEY_USES = (
    *("digital_signature", "content_commitment", "key_encipherment", "data_encipherment", "key_agreement"),
    *("key_cert_sign", "crl_sign", "encipher_only", "decipher_only"),
)


def ensure_certificate(folder: Path, server: str, hosts: Iterable[str]) -> None:
    """Leaves SERVER.pem and SERVER.key in the folder, signed by its ca.pem, which is made if it is missing.

    A certificate is issued again if it ends soon, or is for other names or from another authority. Its key stays the
    same, so a server that reads the two files during a renewal always finds that they match.
    """
    authority = _ensure_authority(folder)
    key = _ensure_key(folder / f"{server}.key")
    names = x509.SubjectAlternativeName(map(_alternative_name, dict.fromkeys((server, *hosts))))
    path = folder / f"{server}.pem"
    if _is_current(path, key, names, authority):
        return
    authority_key = _read_key(folder / "ca.key")
    if authority_key.public_key() != authority.public_key():
        raise RefabError(f"{folder / 'ca.key'} is not the key of {folder / 'ca.pem'}; put the right one there")
    # NATS servers are also each other's clients.
    purposes = x509.ExtendedKeyUsage([ExtendedKeyUsageOID.SERVER_AUTH, ExtendedKeyUsageOID.CLIENT_AUTH])
    builder = (
        _builder(_name(server), key, authority.subject, SERVER_DAYS, uses=("digital_signature",))
        .add_extension(x509.BasicConstraints(ca=False, path_length=None), critical=False)
        .add_extension(purposes, critical=False)
        .add_extension(names, critical=False)
    )
    for extension in authority.extensions:
        if isinstance(extension.value, x509.SubjectKeyIdentifier):
            identifier = x509.AuthorityKeyIdentifier.from_issuer_subject_key_identifier(extension.value)
            builder = builder.add_extension(identifier, critical=False)
    _sign(builder, authority_key, path)


def ends_at(certificate: Path) -> float:
    return _read_certificate(certificate).not_valid_after_utc.timestamp()


def _ensure_authority(folder: Path) -> x509.Certificate:
    folder.mkdir(mode=0o700, exist_ok=True)
    if not (folder / "ca.pem").exists():
        key = _ensure_key(folder / "ca.key")
        name = _name(f"Refab-{secrets.token_hex(4)}")
        builder = _builder(name, key, name, AUTHORITY_DAYS, uses=("key_cert_sign", "crl_sign"))
        _sign(builder.add_extension(x509.BasicConstraints(True, None), critical=True), key, folder / "ca.pem")
    return _read_certificate(folder / "ca.pem")


def _ensure_key(path: Path) -> PrivateKey:
    if not path.exists():
        key = ec.generate_private_key(ec.SECP256R1())
        layout = serialization.PrivateFormat.PKCS8
        write_atomically(path, key.private_bytes(serialization.Encoding.PEM, layout, serialization.NoEncryption()))
    return _read_key(path)


def _is_current(path: Path, key: PrivateKey, names: x509.SubjectAlternativeName, authority: x509.Certificate) -> bool:
    try:
        certificate = _read_certificate(path)
        certificate.verify_directly_issued_by(authority)
    except (RefabError, ValueError, TypeError, InvalidSignature):
        return False
    return (
        certificate.public_key() == key.public_key()
        and any(extension.value == names for extension in certificate.extensions)
        and certificate.not_valid_after_utc > datetime.now(UTC) + timedelta(days=RENEWAL_DAYS)
    )


def _builder(
    subject: x509.Name, key: PrivateKey, issuer: x509.Name, days: int, uses: tuple[str, ...]
) -> x509.CertificateBuilder:
    now = datetime.now(UTC)
    serial = x509.random_serial_number()
    return (
        x509.CertificateBuilder(issuer, subject, key.public_key(), serial, now, now + timedelta(days=days))
        .add_extension(x509.KeyUsage(**{use: use in uses for use in _KEY_USES}), critical=True)
        .add_extension(x509.SubjectKeyIdentifier.from_public_key(key.public_key()), critical=False)
    )


def _sign(builder: x509.CertificateBuilder, key: PrivateKey, path: Path) -> None:
    # A lab's own authority may have an Ed25519 or Ed448 key, which brings its own hash.
    digest = hashes.SHA256() if isinstance(key, ec.EllipticCurvePrivateKey | rsa.RSAPrivateKey) else None
    write_atomically(path, builder.sign(key, digest).public_bytes(serialization.Encoding.PEM), mode=0o644)


def _read_certificate(path: Path) -> x509.Certificate:
    try:
        return x509.load_pem_x509_certificate(path.read_bytes())
    except (OSError, ValueError) as error:
        raise RefabError(f"{path} cannot be read as a PEM certificate ({error})") from None


def _read_key(path: Path) -> PrivateKey:
    try:
        return cast(PrivateKey, serialization.load_pem_private_key(path.read_bytes(), password=None))
    except (OSError, ValueError, TypeError, UnsupportedAlgorithm) as error:
        raise RefabError(f"{path} cannot be read as a PEM key without a passphrase ({error})") from None


def _name(common_name: str) -> x509.Name:
    return x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, common_name)])


def _alternative_name(host: str) -> x509.GeneralName:
    try:
        return x509.IPAddress(ipaddress.ip_address(host))
    except ValueError:
        return x509.DNSName(host)
