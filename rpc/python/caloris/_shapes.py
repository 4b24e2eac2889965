"""From annotations to shapes, and from plain values back to what the annotations name."""

import dataclasses
import enum
import functools
import json
import types
import typing
from collections.abc import Callable, Mapping, Sequence
from typing import Annotated, Any, Literal, TypeAlias, get_args, get_origin

from . import _native


@dataclasses.dataclass(frozen=True)
class _Primitive:
    shape: str


@dataclasses.dataclass(frozen=True)
class Err:
    """Makes a reply a Rust `Result<T, E>`, when it is written `Annotated[T, Err(E)]`.

    The handler returns a `T`, or raises `ReplyError` with an `E`.
    """

    type: Any


u8: TypeAlias = Annotated[int, _Primitive("u8")]
u16: TypeAlias = Annotated[int, _Primitive("u16")]
u32: TypeAlias = Annotated[int, _Primitive("u32")]
u64: TypeAlias = Annotated[int, _Primitive("u64")]
u128: TypeAlias = Annotated[int, _Primitive("u128")]
i8: TypeAlias = Annotated[int, _Primitive("i8")]
i16: TypeAlias = Annotated[int, _Primitive("i16")]
i32: TypeAlias = Annotated[int, _Primitive("i32")]
i64: TypeAlias = Annotated[int, _Primitive("i64")]
i128: TypeAlias = Annotated[int, _Primitive("i128")]
f32: TypeAlias = Annotated[float, _Primitive("f32")]
f64: TypeAlias = Annotated[float, _Primitive("f64")]
char: TypeAlias = Annotated[str, _Primitive("char")]

Shape: TypeAlias = Any
"""The JSON of a `raw::Shape`."""

Build: TypeAlias = Callable[[Any], Any]


def as_is(value: Any) -> Any:
    return value


@dataclasses.dataclass
class Type:
    """What an annotation means on the wire, and what turns a decoded value into one of it."""

    shape: Shape
    build: Build = as_is


_PLAIN: dict[Any, Shape] = {
    None: "unit",
    types.NoneType: "unit",
    bool: "bool",
    int: "i64",
    float: "f64",
    str: "str",
    bytes: {"seq": "u8"},
}

Enclosing: TypeAlias = tuple[tuple[Any, Type], ...]
"""The named types around a place, innermost first. One that comes again is a recursion."""


@functools.lru_cache(maxsize=1024)
def field_names(cls: type) -> list[str] | None:
    """Those of a dataclass or a named tuple."""
    if dataclasses.is_dataclass(cls):
        return [field.name for field in dataclasses.fields(cls) if field.init]
    return list(cls._fields) if issubclass(cls, tuple) and hasattr(cls, "_fields") else None


def error_type(annotation: Any) -> Err | None:
    extras = get_args(annotation)[1:] if get_origin(annotation) is Annotated else ()
    return next((extra for extra in extras if isinstance(extra, Err)), None)


def of_parameters(annotations: Sequence[Any]) -> Type:
    """No parameter travels as `()`, one as itself, and more as a tuple."""
    if len(annotations) == 1:
        return of(annotations[0])
    return _tuple([of(each) for each in annotations])


def of_reply(annotation: Any) -> Type:
    error = error_type(annotation)
    if error is None:
        return of(annotation)

    def variants(inside: Enclosing) -> Type:
        both = {"Ok": of(annotation, inside), "Err": of(error.type, inside)}
        return Type({"enum": _members(both)})

    return _named(object(), "Result", (), variants)


def of(annotation: Any, enclosing: Enclosing = ()) -> Type:
    origin, parts = get_origin(annotation), get_args(annotation)
    if origin is Annotated:
        named = [extra.shape for extra in parts[1:] if isinstance(extra, _Primitive)]
        return Type(named[-1]) if named else of(parts[0], enclosing)
    if origin in (typing.Union, types.UnionType):
        return _union(parts, enclosing)
    if origin is Literal and all(isinstance(part, str) for part in parts):
        return Type({"enum": _members({name: Type("unit") for name in parts})})
    if origin in (list, set, frozenset, Sequence) and parts or origin is tuple and ... in parts:
        return _sequence(list if origin is Sequence else origin, of(parts[0], enclosing))
    if origin is tuple:
        return _tuple([of(part, enclosing) for part in parts])
    if origin in (dict, Mapping) and parts:
        return _map(of(parts[0], enclosing), of(parts[1], enclosing))
    # A `NewType`, or an alias from a `type` statement.
    for inner in ("__supertype__", "__value__"):
        if hasattr(annotation, inner):
            return of(getattr(annotation, inner), enclosing)
    if annotation is None or isinstance(annotation, type):
        return _class(annotation, enclosing)
    raise _unknown(annotation)


def _unknown(annotation: Any) -> TypeError:
    return TypeError(
        f"{annotation!r} has no shape; use a dataclass, an enum, a number, `str`, `bytes`, "
        "`caloris.RemoteBulk`, or a `list[T]`, `tuple[A, B]`, `dict[K, V]` or `T | None` of those"
    )


def _class(cls: Any, enclosing: Enclosing) -> Type:
    if cls in _PLAIN:
        return Type(_PLAIN[cls])
    if cls in (_native.RemoteBulk, _native.Exposure):
        return Type(json.loads(_native.remote_bulk_shape()))
    if issubclass(cls, enum.Enum):
        variants = _members({member.name: Type("unit") for member in cls})
        return Type({"named": [cls.__name__, {"enum": variants}]}, cls.__getitem__)
    if field_names(cls) is None and not typing.is_typeddict(cls):
        raise _unknown(cls)
    return _named(cls, cls.__name__, enclosing, lambda inside: _fields(cls, inside))


def _named(key: Any, name: str, enclosing: Enclosing, inner: Callable[[Enclosing], Type]) -> Type:
    for levels, (outer, known) in enumerate(enclosing):
        if outer == key:
            return Type({"recursion": levels}, lambda value: known.build(value))  # noqa: B023
    whole = Type(None)
    inside = inner(((key, whole), *enclosing))
    whole.shape, whole.build = {"named": [name, inside.shape]}, inside.build
    return whole


def _members(members: dict[str, Type]) -> Shape:
    return [{"name": name, "aliases": [], "shape": each.shape} for name, each in members.items()]


def _fields(cls: Any, enclosing: Enclosing) -> Type:
    hints = typing.get_type_hints(cls, localns={cls.__name__: cls}, include_extras=True)
    names = list(hints) if typing.is_typeddict(cls) else field_names(cls) or []
    fields = {name: of(hints[name], enclosing) for name in names}
    if not names:
        return Type("unit", lambda _: cls())
    if names == ["_0"]:
        return Type(fields["_0"].shape, lambda value: cls(fields["_0"].build(value)))
    if names[0] == "_0":
        parts = _tuple(list(fields.values()))
        return Type(parts.shape, lambda value: cls(*parts.build(value)))

    def build(value: dict[str, Any]) -> Any:
        return cls(**{name: field.build(value[name]) for name, field in fields.items()})

    return Type({"struct": _members(fields)}, build)


def _union(parts: tuple[Any, ...], enclosing: Enclosing) -> Type:
    """`T | None` is an `Option`, and a union of dataclasses an enum with a variant for each."""
    classes = tuple(part for part in parts if part is not types.NoneType)
    if len(classes) < len(parts):
        some = of(classes[0], enclosing) if len(classes) == 1 else _union(classes, enclosing)
        return Type({"option": some.shape}, lambda it: None if it is None else some.build(it))
    if not all(dataclasses.is_dataclass(part) for part in parts):
        raise TypeError(f"a union has to be `T | None`, or one of dataclasses, not {parts!r}")

    def choice(inside: Enclosing) -> Type:
        variants = {part.__name__: _fields(part, inside) for part in parts}

        def build(value: str | dict[str, Any]) -> Any:
            ((name, contents),) = [(value, None)] if isinstance(value, str) else value.items()
            return variants[name].build(contents)

        return Type({"enum": _members(variants)}, build)

    return _named(parts, "Or".join(part.__name__ for part in parts), enclosing, choice)


def _sequence(collect: Any, element: Type) -> Type:
    if element.build is not as_is:
        return Type({"seq": element.shape}, lambda value: collect(map(element.build, value)))
    return Type({"seq": element.shape}, collect)


def _tuple(parts: list[Type]) -> Type:
    shape = {"tuple": [part.shape for part in parts]} if parts else "unit"
    if all(part.build is as_is for part in parts):
        return Type(shape)
    return Type(shape, lambda all: tuple(it.build(one) for it, one in zip(parts, all, strict=True)))


def _map(keys: Type, values: Type) -> Type:
    def build(entries: Any) -> dict[Any, Any]:
        pairs = entries.items() if isinstance(entries, dict) else entries
        return {keys.build(key): values.build(value) for key, value in pairs}

    is_plain = keys.build is as_is and values.build is as_is
    return Type({"map": [keys.shape, values.shape]}, as_is if is_plain else build)
