"""The types of `peer.rs`."""

from __future__ import annotations

import enum
from dataclasses import dataclass

import caloris


class Mode(enum.Enum):
    Read = 1
    Write = 2


@dataclass
class File:
    pass


@dataclass
class Link:
    _0: str


@dataclass
class Device:
    major: caloris.u32
    minor: caloris.u32


@dataclass
class Entry:
    path: str
    size: caloris.u64
    mode: Mode
    kind: File | Link | Device
    weights: list[caloris.f32]
    tags: dict[str, tuple[caloris.i8, bool]]
    data: bytes
    parent: Entry | None
