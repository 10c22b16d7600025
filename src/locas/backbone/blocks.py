"""A block-sparse layout for shared-prefix attention, which skips most masked scores."""

from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from locas.backbone.buckets import bucket, power_of_two

PREFIX = -1  # the branch of the shared prefix. Branches below -1 don't attend to the prefix


def can_attend(branch: Tensor, owner: Tensor) -> Tensor:
    """Whether a query in `branch` may attend to a key in branch `owner`."""
    return (owner == branch) | ((owner == PREFIX) & (branch >= PREFIX))


@dataclass(frozen=True)
class Blocks:
    """Blocks of as many queries as the longest branch has. Short branches share a block."""

    rows: Tensor  # each block's queries, padded with its first: (blocks, most queries)
    columns: Tensor  # the keys that they attend to, padded with others: (blocks, most keys)
    token_rows: Tensor  # each chunk token's index in the flattened `rows`: (chunk,)

    @classmethod
    def of(cls, owners: Tensor, lengths: Mapping[int, int]) -> "Blocks | None":
        """The layout for branches that add `lengths` tokens, or None if dense is as cheap."""
        device, owners = owners.device, owners.cpu()  # nearly every layout has new shapes
        chunk, queries = sum(lengths.values()), max(lengths.values())
        starts, count = _first_fit(lengths, queries)
        branches = owners.new_tensor(list(lengths))
        block_of = owners.new_tensor([starts[branch] // queries for branch in lengths])
        visible = owners.new_zeros((count, len(owners)), dtype=torch.int32)
        visible.index_add_(0, block_of, can_attend(branches[:, None], owners).to(visible))
        keys = int(visible.count_nonzero(1).max())
        if 2 * count * keys * queries > chunk * len(owners) or count * keys > 4 * len(owners):
            return None
        width, keys = power_of_two(queries, device), power_of_two(keys, device)
        starts = {b: start // queries * width + start % queries for b, start in starts.items()}
        token_rows = owners.new_tensor([starts[b] + n for b in lengths for n in range(lengths[b])])
        rows = owners.new_full((count * width,), -1)
        rows[token_rows] = torch.arange(chunk)
        rows = rows.view(count, width)
        rows = torch.where(rows < 0, rows[:, :1], rows)
        columns = (visible == 0).byte().argsort(dim=1, stable=True)[:, :keys]
        blocks = torch.arange(bucket(count, device)) % count  # copies fill the bucket
        return cls(rows[blocks].to(device), columns[blocks].to(device), token_rows.to(device))


def _first_fit(lengths: Mapping[int, int], size: int) -> tuple[dict[int, int], int]:
    """First-fit-decreasing packing: each branch's flat offset, and the number of blocks."""
    starts, filled = {}, list[int]()
    for branch, length in sorted(lengths.items(), key=lambda item: -item[1]):
        block = next((n for n, used in enumerate(filled) if used + length <= size), len(filled))
        if block == len(filled):
            filled.append(0)
        starts[branch] = block * size + filled[block]
        filled[block] += length
    return starts, len(filled)
