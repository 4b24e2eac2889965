"""The exceptions."""

from typing import Any


class Error(Exception):
    """A failure of a call, a transfer or an engine. Its text names the RPC, the peer and the cause.

    A handler that raises one of its own making passes the class on to its caller, unless that is
    `ConnectionFailed`, which is about the caller's own connection.
    """

    kind: str = "Other"
    """The name of the cause, as Rust's `ErrorKind` has it."""

    may_have_run: bool
    """False if the call's handler surely did not run, so that it is safe to repeat the call.

    By default, only a handler's `Denied` and `Unavailable` mean that it has done nothing.
    """

    _is_users: bool = True

    def __init__(self, message: str = "", *, may_have_run: bool | None = None) -> None:
        super().__init__(message)
        is_refusal = isinstance(self, Denied | Unavailable)
        self.may_have_run = not is_refusal if may_have_run is None else may_have_run

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), self.args, self.__dict__


class TimedOut(Error, TimeoutError):
    """The deadline has passed, or a transfer has made no progress for too long."""

    kind = "TimedOut"


class ConnectionFailed(Error, ConnectionError):
    """The peer cannot be reached, or the connection has broken. The next call connects again."""

    kind = "PeerLost"


class Unavailable(Error):
    """The peer cannot do it just now, is overloaded or is shutting down. It may work later."""

    kind = "Unavailable"


class Denied(Error, PermissionError):
    """The peer does not admit the caller, the request or the access."""

    kind = "Denied"


class UnknownRpc(Error):
    """The peer has no handler of that name in that provider."""

    kind = "UnknownRpc"


class TypeMismatch(Error, TypeError):
    """A value does not fit the RPC's types. The text names the field."""

    kind = "TypeMismatch"


class HandlerError(Error):
    """The handler has raised an exception, returned an error or panicked."""

    kind = "Handler"


class ReplyError(Error):
    """The reply is the `Err` of a Rust `Result`. A handler that declares an `Err` raises this."""

    kind = "Handler"

    value: Any
    """What the `Err` holds."""

    def __init__(self, value: Any) -> None:
        Exception.__init__(self, value)
        self.value, self.may_have_run = value, True


_CLASSES: dict[str, type[Error]] = {
    "TimedOut": TimedOut,
    "Unreachable": ConnectionFailed,
    "PeerLost": ConnectionFailed,
    "Unavailable": Unavailable,
    "Overloaded": Unavailable,
    "ShutDown": Unavailable,
    "Denied": Denied,
    "UnknownRpc": UnknownRpc,
    "UnknownProvider": UnknownRpc,
    "TypeMismatch": TypeMismatch,
    "Handler": HandlerError,
}


def from_native(kind: str, message: str, may_have_run: bool) -> Error:
    """An error of the library's. A handler that lets it through fails as `HandlerError`."""
    error = _CLASSES.get(kind, Error)(message, may_have_run=may_have_run)
    error.kind, error._is_users = kind, False
    return error
