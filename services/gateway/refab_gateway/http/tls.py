"""Loads the gateway's TLS certificate. A renewed certificate is used from the next connection on."""

import logging
import os
import ssl
from pathlib import Path

from refab_common.errors import BadInput

log = logging.getLogger(__name__)


def load_certificate(certificate: Path | None, key: Path | None) -> ssl.SSLContext:
    if not (certificate and key):
        raise BadInput("set both REFAB_TLS_CERT and REFAB_TLS_KEY for HTTPS, or neither")
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.minimum_version = ssl.TLSVersion.TLSv1_2
    try:
        context.load_cert_chain(certificate, key, password="")  # Without one, OpenSSL would ask on the terminal.
    except OSError as error:
        cause = "they are not a PEM certificate and its unencrypted key" if isinstance(error, ssl.SSLError) else None
        raise BadInput(
            f"cannot use {certificate} and {key} ({cause or error.strerror}); check REFAB_TLS_CERT and REFAB_TLS_KEY"
        ) from None
    return context


def renewing_context(certificate: Path | None, key: Path | None) -> ssl.SSLContext:
    """Gives a context that loads the two files again whenever it finds, during a handshake, that they have changed."""

    def file_versions() -> list[tuple[int, int, int]]:
        try:
            statuses = [os.stat(file) for file in (certificate, key) if file]
            return [(status.st_ino, status.st_ctime_ns, status.st_size) for status in statuses]
        except OSError:
            return []

    last_tried = file_versions()
    first = newest = load_certificate(certificate, key)

    def use_newest(connection: ssl.SSLObject, name: str | None, context: ssl.SSLContext) -> None:
        """OpenSSL calls this in every handshake, whether or not the client names a host."""
        nonlocal last_tried, newest
        if (found := file_versions()) != last_tried:
            last_tried = found
            try:
                newest = load_certificate(certificate, key)
                log.info("took the renewed certificate %s", certificate)
            except BadInput as error:  # One of the two files may not have been replaced yet.
                log.warning("keeping the old certificate: %s", error)
        connection.context = newest

    first.sni_callback = use_newest
    return first
