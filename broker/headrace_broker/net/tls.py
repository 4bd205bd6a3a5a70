"""TLS for the Kafka and HTTP listeners: version 1.2 or later, with Python's default ciphers."""

import logging
import ssl
from pathlib import Path

from headrace_broker.errors import StartupError
from headrace_broker.settings import Settings

log = logging.getLogger(__name__)


class Tls:
    """The listeners' TLS contexts, `kafka` and `http`, which are None without `tls_cert`."""

    def __init__(self, settings: Settings) -> None:
        """Load the certificates. Raises `StartupError` if they cannot be used."""
        self._settings = settings
        self.expiries: dict[str, float] = {}
        """By setting, the Unix time at which the certificate that is in use expires."""
        self._load()
        self._note_expiry("etcd_cert", settings.etcd_cert)  # `reload` does not read this file.

    def _load(self) -> None:
        # HTTP accepts a client without a certificate, so that it can be told why it is refused, or
        # can ask for /ready.
        self.kafka = self._context(requires_certificate=self._settings.auth == {"mtls"})
        self.http = self._context(requires_certificate=False)
        self._note_expiry("tls_cert", self._settings.tls_cert)

    def _note_expiry(self, setting: str, path: Path | None) -> None:
        """Record when a certificate chain expires, which is the earliest expiry in the chain."""
        self.expiries.pop(setting, None)
        if path is None:
            return
        from cryptography import x509  # Imported late, so a broker without TLS never loads it.

        try:
            chain = x509.load_pem_x509_certificates(path.read_bytes())
            self.expiries[setting] = min(each.not_valid_after_utc for each in chain).timestamp()
        except (OSError, ValueError, x509.InvalidVersion) as error:
            log.warning("cannot tell when %s %s expires: %s", setting, path, error)

    def reload(self) -> None:
        """Read the TLS files again for new connections. On failure, keep the current contexts."""
        try:
            self._load()
            log.info("read the TLS files again")
        except StartupError as error:
            log.error("%s; going on with the last ones", error)

    def _context(self, *, requires_certificate: bool) -> ssl.SSLContext | None:
        settings = self._settings
        if settings.tls_cert is None:
            return None
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.minimum_version = ssl.TLSVersion.TLSv1_2
        context.options |= ssl.OP_NO_RENEGOTIATION
        files = f"tls_cert {settings.tls_cert} with tls_key {settings.tls_key or 'in it'}"
        try:
            # With no password, an encrypted key would wait for one on the terminal.
            context.load_cert_chain(settings.tls_cert, settings.tls_key, password="")
            if settings.tls_client_ca:
                files = f"tls_client_ca {settings.tls_client_ca}"
                context.load_verify_locations(settings.tls_client_ca)
                required = requires_certificate
                context.verify_mode = ssl.CERT_REQUIRED if required else ssl.CERT_OPTIONAL
        except OSError as error:
            raise StartupError(
                f"cannot use {files} ({error.strerror}); give unencrypted PEM files that match"
            ) from error
        return context
