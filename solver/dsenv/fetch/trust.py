"""Which certificates are trusted. As for pip, those are the system's, certifi's, and any that the settings name."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from requests.adapters import HTTPAdapter

_SYSTEM_STORE = "/etc/ssl/certs"


def trusting_adapter(**options: Any) -> HTTPAdapter:
    """Return an adapter that trusts the system's store. requests adds certifi's bundle, or the one that it is given."""
    import ssl

    import truststore
    from requests.adapters import HTTPAdapter
    from urllib3.connection import HTTPSConnection

    class Connection(HTTPSConnection):
        def connect(self) -> None:
            # Each has its own: truststore holds a context for the whole of a handshake.
            self.ssl_context = truststore.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
            super().connect()

    class Adapter(HTTPAdapter):
        def get_connection_with_tls_context(self, *arguments: Any, **settings: Any) -> Any:
            pool: Any = super().get_connection_with_tls_context(*arguments, **settings)
            if pool.ConnectionCls is HTTPSConnection:
                pool.ConnectionCls = Connection
            return pool

    return Adapter(**options)


def trust_variables(cert: str) -> dict[str, str]:
    """Return the variables that make uv and py-rattler trust the same. `cert` is a file, a folder or ""."""
    import certifi

    folders = [cert, *(os.environ.get("SSL_CERT_DIR") or _SYSTEM_STORE).split(":")]
    existing = [folder for folder in dict.fromkeys(folders) if os.path.isdir(folder)]
    return {"SSL_CERT_FILE": cert if os.path.isfile(cert) else certifi.where(), "SSL_CERT_DIR": ":".join(existing)}
