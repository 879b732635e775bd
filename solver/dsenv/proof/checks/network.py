"""Keep the checks off the network, so that their result does not depend on it."""

from __future__ import annotations

import errno
import os
import socket
from typing import Any

_DEAD_PORT = 9
_REFUSAL = "dsenv runs its checks without a network"
_OF_BROKEN_CODE = (ImportError, AttributeError, NameError, TypeError, ValueError)
_VARIABLES = {
    "HF_HUB_OFFLINE": "1",
    "HF_DATASETS_OFFLINE": "1",
    "TRANSFORMERS_OFFLINE": "1",
    "WANDB_MODE": "disabled",
    "no_proxy": "localhost,127.0.0.1",
    # These reach compiled code and other programs, which do not use Python's sockets.
    **dict.fromkeys(("http_proxy", "https_proxy", "all_proxy"), f"http://127.0.0.1:{_DEAD_PORT}"),
}

attempts: list[str] = []  # the hosts that were refused


def cut_off() -> None:
    """Refuse every look-up of another host, and every connection to one."""
    for name, value in _VARIABLES.items():
        os.environ[name] = os.environ[name.upper()] = value
    look_up, connect = socket.getaddrinfo, socket.socket.connect

    def guarded_look_up(host: Any, port: Any, *arguments: Any, **options: Any) -> Any:
        _refuse_unless_local(host, port)
        return look_up(host, port, *arguments, **options)

    def guarded_connect(self: socket.socket, address: Any) -> None:
        # A datagram socket sends nothing when it connects. That is a common way to learn the machine's own address.
        if isinstance(address, tuple) and self.type != socket.SOCK_DGRAM:
            _refuse_unless_local(*address[:2])
        connect(self, address)

    socket.getaddrinfo = guarded_look_up
    socket.socket.connect = guarded_connect  # type: ignore[assignment, method-assign]


def is_cause_of(error: BaseException) -> bool:
    """Return whether a refused connection led to the error, and did not merely come before it."""
    chain: list[BaseException] = []
    link: BaseException | None = error
    while link is not None and link not in chain:
        chain.append(link)
        link = link.__cause__ or (None if isinstance(link, _OF_BROKEN_CODE) else link.__context__)
    # nltk and its like swallow the refusal, and then miss what they were to download.
    misses_download = attempts and type(error) in (FileNotFoundError, LookupError)
    return bool(misses_download) or any(_REFUSAL in str(link) or _is_of_offline_hub(link) for link in chain)


def _is_of_offline_hub(error: BaseException) -> bool:
    """Hugging Face's libraries are told that they are offline, and so never try."""
    return type(error).__name__ in ("OfflineModeIsEnabled", "LocalEntryNotFoundError") or (
        isinstance(error, ConnectionError) and "Couldn't reach" in str(error)
    )


def _refuse_unless_local(host: str | bytes | None, port: object) -> None:
    name = os.fsdecode(host or "")
    is_local = name in ("", "localhost", "0.0.0.0", "::", "::1", socket.gethostname()) or name.startswith("127.")
    if not is_local or port == _DEAD_PORT:
        attempts.append(name)
        raise OSError(errno.ENETUNREACH, _REFUSAL)
