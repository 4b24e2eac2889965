"""A Python function as the handler of an RPC."""

import inspect
import json
import logging
import typing
from collections.abc import Callable
from typing import Any

from . import _native, _shapes
from ._channel import AsyncChannel, Channel
from ._driver import Driver
from ._errors import Error, ReplyError
from ._request import AsyncRequest, Request

_log = logging.getLogger("caloris")


class Handler:
    """Its parameters are a request if it wants one, the RPC's own, and a channel if it is one."""

    def __init__(self, function: Callable[..., Any], name: str, provider: int) -> None:
        self._function, self._name = function, name
        self.is_coroutine = inspect.iscoroutinefunction(function)
        self._request: type = AsyncRequest if self.is_coroutine else Request
        self._channel: type = AsyncChannel if self.is_coroutine else Channel
        hints = typing.get_type_hints(function, include_extras=True)
        parameters = list(inspect.signature(function).parameters.values())
        self._takes_request = bool(parameters) and self._is_request(parameters[0].name, hints)
        annotations = [self._annotation(it, hints) for it in parameters[self._takes_request :]]
        reply = hints.get("return")
        self._has_err = _shapes.error_type(reply) is not None
        self._received: _shapes.Type | None = None
        if annotations and self._is(typing.get_origin(annotations[-1]), self._channel):
            self._received, sent = map(_shapes.of, typing.get_args(annotations.pop()))
            returns = {"named": ["Channel", {"tuple": [self._received.shape, sent.shape]}]}
        else:
            returns = _shapes.of_reply(reply).shape
        takes = _shapes.of_parameters(annotations)
        self._build, self._count = takes.build, len(annotations)
        shapes = json.dumps(takes.shape), json.dumps(returns)
        self.rpc = _native.Rpc(name, provider, *shapes, self._received is not None)

    def _is_request(self, name: str, hints: dict[str, Any]) -> bool:
        return self._is(hints[name], self._request) if name in hints else name == "request"

    def _is(self, annotation: Any, wanted: type) -> bool:
        """Raises if it is the other one of the pair."""
        pair = (Request, AsyncRequest) if wanted is self._request else (Channel, AsyncChannel)
        if annotation in pair and annotation is not wanted:
            kind = "an async" if self.is_coroutine else "a plain"
            raise TypeError(f"`{self._name}` is {kind} handler, which gets `{wanted.__name__}`")
        return annotation is wanted

    def _annotation(self, parameter: inspect.Parameter, hints: dict[str, Any]) -> Any:
        if parameter.kind not in (parameter.POSITIONAL_ONLY, parameter.POSITIONAL_OR_KEYWORD):
            raise TypeError(f"`{self._name}` gets its arguments by position, unlike `{parameter}`")
        if parameter.name not in hints:
            raise TypeError(f"the parameter `{parameter.name}` of `{self._name}` needs a type")
        return hints[parameter.name]

    def __call__(self, driver: Driver, request: _native.Request) -> Any:
        if self.is_coroutine:
            return self._run_async(driver, request)
        channel = request.take_channel() if self._received else None
        try:
            self._reply(request, self._function(*self._arguments(driver, request, channel)))
        except BaseException as error:
            self._fail(request, error)
        finally:
            if channel:
                channel.close()

    async def _run_async(self, driver: Driver, request: _native.Request) -> None:
        channel = request.take_channel()
        try:
            self._reply(request, await self._function(*self._arguments(driver, request, channel)))
        except BaseException as error:
            self._fail(request, error)
        finally:
            if channel:
                channel.close()

    def _arguments(
        self, driver: Driver, request: _native.Request, channel: _native.Channel | None
    ) -> tuple[Any, ...]:
        value = self._build(request.take_arguments())
        arguments: tuple[Any, ...] = (value,) if self._count == 1 else value or ()
        if channel and self._received:
            arguments += (self._channel(driver, channel, self._received.build),)
        return (self._request(driver, request), *arguments) if self._takes_request else arguments

    def _reply(self, request: _native.Request, reply: Any) -> None:
        request.reply({"Ok": reply} if self._has_err else reply)

    def _fail(self, request: _native.Request, error: BaseException) -> None:
        """Answers the request. An interruption, such as Ctrl-C, then goes on."""
        if isinstance(error, ReplyError) and error._is_users and self._has_err:
            try:
                return request.reply({"Err": error.value})
            except Error as unfit:
                error = unfit
        text = f"{type(error).__name__}: {error}".encode(errors="backslashreplace").decode()
        if isinstance(error, Error) and error._is_users and not isinstance(error, ReplyError):
            return request.fail(text.partition(": ")[2], error.kind, error.may_have_run)
        request.fail(text, None, True)
        if not isinstance(error, Exception):
            raise error
        # A caller that has gone is the usual cause of a failed transfer or channel.
        is_expected = isinstance(error, Error) and (
            error.kind == "Cancelled" or request.is_cancelled()
        )
        level = logging.DEBUG if is_expected else logging.ERROR
        _log.log(level, "the handler of `%s` has failed", self._name, exc_info=error)
