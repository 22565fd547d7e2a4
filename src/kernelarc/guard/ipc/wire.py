"""Length-prefixed JSON over a Unix socket. Nothing is ever unpickled."""

import json
import socket
import struct
from collections.abc import Sequence
from typing import Any

MAX_MESSAGE_BYTES = 64 << 20
_HEADER = struct.Struct("<I")
Message = dict[str, Any]


def send(connection: socket.socket, message: Message, fds: Sequence[int] = ()) -> None:
    body = json.dumps(message).encode()
    if fds:
        socket.send_fds(connection, [_HEADER.pack(len(body))], fds)
        connection.sendall(body)
    else:
        connection.sendall(_HEADER.pack(len(body)) + body)


def receive(connection: socket.socket, max_fds: int = 0) -> tuple[Message, list[int]]:
    """Raises EOFError when the other side has gone, and ValueError when it sends nonsense."""
    start, fds, _, _ = socket.recv_fds(connection, _HEADER.size, max_fds)
    (size,) = _HEADER.unpack(start + _exactly(connection, _HEADER.size - len(start)))
    if size > MAX_MESSAGE_BYTES:
        raise ValueError(f"a message of {size} bytes")
    message = json.loads(_exactly(connection, size))
    if not isinstance(message, dict):
        raise ValueError("a message that is not an object")
    return message, fds


def _exactly(connection: socket.socket, size: int) -> bytes:
    received = bytearray()
    while len(received) < size:
        if not (chunk := connection.recv(size - len(received))):
            raise EOFError
        received += chunk
    return bytes(received)
