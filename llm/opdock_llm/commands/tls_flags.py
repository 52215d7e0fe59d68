"""The flags that make the server speak HTTPS."""

from typing import TYPE_CHECKING, NoReturn

from opdock import InputError
from opdock_llm.commands.flags import FlagGroup, flag

if TYPE_CHECKING:
    from ssl import SSLContext


class TlsFlags(FlagGroup):
    ssl_key_file: str | None = flag("--ssl-key-file FILE", env="SSL_KEY_FILE")
    """A private key in PEM, for HTTPS."""
    ssl_cert_file: str | None = flag("--ssl-cert-file FILE", env="SSL_CERT_FILE")
    """That key's certificate in PEM, and then the rest of its chain."""

    def tls(self) -> "SSLContext | None":
        import ssl

        key, certificate = self.ssl_key_file, self.ssl_cert_file
        if key is None and certificate is None:
            return None
        if not (key and certificate):
            raise InputError("HTTPS needs both --ssl-key-file and --ssl-cert-file")

        def refuse_password() -> NoReturn:  # OpenSSL would ask at the terminal.
            raise InputError(f"--ssl-key-file {key} has a password; `openssl pkey` removes it")

        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        try:
            context.load_cert_chain(certificate, key, refuse_password)
        except OSError as error:
            cause = error.strerror
            if isinstance(error, ssl.SSLError):
                cause = (error.reason or "not a key and a certificate in PEM").replace("_", " ")
            files = f"--ssl-key-file {key} and --ssl-cert-file {certificate}"
            raise InputError(f"{files} cannot be used: {cause}") from None
        return context
