"""Rounds lengths up to a few sizes on MPS, which compiles and keeps a graph for every shape.

On other devices, each function returns what it was given.
"""

from collections.abc import Mapping, Sequence
from typing import TypeVar

import torch

DEVICES = {"mps"}  # the types of device on which lengths are bucketed

T = TypeVar("T")


def power_of_two(length: int, device: torch.device) -> int:
    """The next of 1, 2, 4, 8, ..., for a dimension whose padding is cheap."""
    return 1 << (length - 1).bit_length() if device.type in DEVICES and length else length


def bucket(length: int, device: torch.device) -> int:
    """The next of 1, 2, 3, 4, 6, 8, 12, ..., which adds less than half."""
    upper = power_of_two(length, device)
    return upper * 3 // 4 if length <= upper * 3 // 4 else upper


def repeat_last(items: Sequence[T], device: torch.device) -> list[T]:
    """The items, with the last repeated to fill their bucket."""
    return [*items, *list(items[-1:]) * (bucket(len(items), device) - len(items))]


def pad_pieces(pieces: Mapping[int, list[int]], device: torch.device) -> dict[int, list[int]]:
    """The pieces of a new `SharedPrefixBatch`, then branches of padding that fill their bucket.

    No token attends to the padding. Its branches are no longer than the longest piece, so that
    positions stay within the context, and attention's blocks don't grow.
    """
    lengths = [len(piece) for piece in pieces.values()]
    padding, longest = [0] * (bucket(sum(lengths), device) - sum(lengths)), max(lengths)
    first = min(-1, *pieces) - 1
    starts = enumerate(range(0, len(padding), longest))
    return {**pieces, **{first - n: padding[start : start + longest] for n, start in starts}}
