"""The socket provider's handshake, without sockets or clocks.

The ends take strict turns:

    client                                      listener
    Hello     nonce                         ->
                                            <-  Hello    nonce
    Request   QP, GIDs, private data        ->
                                            <-  Accept   QP, GID, private data
    Route     the path; its QP is ready     ->
                                            <-  Ready    its QP is ready

After the Hellos, the end whose turn it is may send Abort instead. With a secret, each of those
messages ends in an HMAC-SHA256 of everything said so far. That covers both nonces, so a recording
is of no use later. The client signs first, so a stranger learns nothing from a listener.
"""

from __future__ import annotations

import hmac
import secrets
import struct
from typing import Literal, TypeAlias

from ibpy.cm._errors import AuthenticationError, HandshakeError
from ibpy.cm._providers.socket.messages import (
    NONCE_SIZE,
    Abort,
    Accept,
    Denied,
    Hello,
    Message,
    Ready,
    Request,
    Route,
)

Role: TypeAlias = Literal["client", "listener"]

MAGIC = b"ibpy"
VERSION = 1
MAX_MESSAGE = 512

_HEADER = struct.Struct("!4sBBH")
_SIGNATURE_SIZE = 32
_SCRIPT: tuple[tuple[Role, type[Message]], ...] = (
    ("client", Hello),
    ("listener", Hello),
    ("client", Request),
    ("listener", Accept),
    ("client", Route),
    ("listener", Ready),
)
_UNSIGNED = (Hello, Denied)


class Handshake:
    """One end of the exchange. It turns messages into bytes, and checked bytes into messages."""

    def __init__(self, role: Role, secret: bytes | None = None) -> None:
        self.role = role
        self.error_frame = b""
        """After `receive` has raised: bytes that tell the peer why, to be sent before closing."""
        self.peer = "listener" if role == "client" else "client"
        self._secret = secret
        self._step = 0
        self._transcript = b""
        self._partial = b""

    @property
    def may_abort(self) -> bool:
        return self._turn() == self.role and self._expected() is not Hello

    def hello(self) -> Hello:
        return Hello(self._secret is not None, secrets.token_bytes(NONCE_SIZE))

    def send(self, message: Message) -> bytes:
        if self._turn() != self.role or type(message) not in self._allowed():
            raise RuntimeError(f"the {self.role} cannot send {type(message).__name__} now")
        frame = self._frame(message)
        self._advance(frame, message)
        return frame

    def receive(self, data: bytes) -> Message | None:
        """Takes the next bytes from the peer, and returns its message once that is whole.

        Raises:
            HandshakeError: the peer broke the rules. The handshake is over.
        """
        try:
            if self._turn() != self.peer:
                raise HandshakeError(f"the {self.peer} spoke out of turn")
            self._partial += data
            return self._parse()
        except HandshakeError:
            self._step = len(_SCRIPT)
            raise

    def _turn(self) -> Role | None:
        return _SCRIPT[self._step][0] if self._step < len(_SCRIPT) else None

    def _expected(self) -> type[Message]:
        return _SCRIPT[self._step][1]

    def _allowed(self) -> tuple[type[Message], ...]:
        return (Hello,) if self._expected() is Hello else (self._expected(), Abort, Denied)

    def _advance(self, frame: bytes, message: Message) -> None:
        self._transcript += frame
        self._step = len(_SCRIPT) if isinstance(message, Abort) else self._step + 1

    def _signature_size(self, kind: type[Message]) -> int:
        return 0 if self._secret is None or kind in _UNSIGNED else _SIGNATURE_SIZE

    def _sign(self, frame: bytes, size: int) -> bytes:
        return hmac.digest(self._secret or b"", self._transcript + frame, "sha256") if size else b""

    def _frame(self, message: Message) -> bytes:
        body, signature_size = message.pack(), self._signature_size(type(message))
        frame = _HEADER.pack(MAGIC, VERSION, message.CODE, len(body) + signature_size) + body
        return frame + self._sign(frame, signature_size)

    def _parse(self) -> Message | None:
        frame = self._partial
        if not MAGIC.startswith(frame[: len(MAGIC)]):
            raise HandshakeError(f"the {self.peer} does not speak ibpy's socket handshake")
        if len(frame) < _HEADER.size:
            return None
        kind, size = self._check_header(frame)
        if len(frame) < size:
            return None
        if len(frame) > size:
            raise HandshakeError(f"the {self.peer} spoke out of turn")
        self._partial = b""

        signature_size = self._signature_size(kind)
        signed, signature = frame[: size - signature_size], frame[size - signature_size :]
        if kind is Denied or not hmac.compare_digest(signature, self._sign(signed, signature_size)):
            self.error_frame = b"" if kind is Denied else self._frame(Denied())
            raise AuthenticationError(f"the {self.peer} has another secret")
        try:
            message = kind.unpack(signed[_HEADER.size :])
        except (ValueError, LookupError, struct.error):
            raise HandshakeError(f"the {self.peer} sent a malformed {kind.__name__}") from None
        if isinstance(message, Hello):
            self._check_hello(message)
        self._advance(frame, message)
        return message

    def _check_header(self, frame: bytes) -> tuple[type[Message], int]:
        """Returns the message's type and its whole size."""
        _, version, code, length = _HEADER.unpack_from(frame)
        if version != VERSION:
            self._answer_hello()
            raise HandshakeError(
                f"the {self.peer} speaks version {version} of the socket handshake and this end "
                f"version {VERSION}; use the same ibpy on both"
            )
        kind = next((kind for kind in self._allowed() if code == kind.CODE), None)
        if kind is None:
            raise HandshakeError(f"the {self.peer} sent message {code} out of order")
        size = _HEADER.size + length
        if not _HEADER.size + self._signature_size(kind) <= size <= MAX_MESSAGE:
            raise HandshakeError(f"the {self.peer} sent a {kind.__name__} of {size} bytes")
        return kind, size

    def _check_hello(self, hello: Hello) -> None:
        if hello.has_secret != (self._secret is not None):
            self._answer_hello()
            has, lacks = (self.peer, self.role) if hello.has_secret else (self.role, self.peer)
            raise AuthenticationError(
                f"the {has} has a secret and the {lacks} has none; pass the same secret= to both"
            )

    def _answer_hello(self) -> None:
        """Our own Hello lets the client work out the same mismatch."""
        if self._step == 0:
            self.error_frame = self._frame(self.hello())
