"""The builds of `cuda/wkv_tiled.cu`, and which of them suit a card and a batch."""

import math
from dataclasses import dataclass, replace
from functools import cached_property

from rwkvtrain.ops.catalogue import Op, multihead_op

HEAD_SIZE = 64
SPAN = 128  # steps between the states that forward keeps, like CHUNK_LEN in RWKV-LM's kernel


@dataclass(frozen=True)
class Tile:
    """How a head's state matrix is dealt out to blocks and threads."""

    by_key: bool  # parallel over keys, and summing over values; or else the reverse
    summed: int  # a thread's entries along the axis that is summed
    owned: int  # and along the parallel one
    width: int = HEAD_SIZE  # a block's part of the parallel axis
    unroll: int = 2

    @property
    def name(self) -> str:
        return f"by_{'key' if self.by_key else 'value'}_{self.summed}x{self.owned}"

    @property
    def threads(self) -> int:
        consumers = HEAD_SIZE // self.summed * self.width // self.owned
        return consumers + HEAD_SIZE

    def blocks(self, batch: int, time: int, channels: int) -> int:
        per_head = math.ceil(time / SPAN) if self.by_key else HEAD_SIZE // self.width
        return batch * channels // HEAD_SIZE * per_head


# The fastest for WKV-7 on an H100, and for Volta on a simulated V100.
BY_VALUE = Tile(by_key=False, summed=16, owned=2)
BY_VALUE_FEW_HEADS = Tile(by_key=False, summed=16, owned=1, width=16, unroll=8)
BY_VALUE_VOLTA = Tile(by_key=False, summed=8, owned=4)
BY_KEY = Tile(by_key=True, summed=16, owned=4)
BY_KEY_VOLTA = Tile(by_key=True, summed=8, owned=4)
TILES = (BY_VALUE, BY_VALUE_FEW_HEADS, BY_VALUE_VOLTA, BY_KEY, BY_KEY_VOLTA)


def choose_tiles(heads: int, sm_count: int, arch: int) -> tuple[Tile, Tile]:
    """For the passes by value and by key. `heads` counts those of the whole batch."""
    by_value, by_key = (BY_VALUE_VOLTA, BY_KEY_VOLTA) if arch < 80 else (BY_VALUE, BY_KEY)
    return BY_VALUE_FEW_HEADS if heads < min_heads_to_fill_sms(sm_count) else by_value, by_key


def min_heads_to_fill_sms(sm_count: int) -> int:
    """A head split over four blocks loads its keys four times. That pays only on idle SMs."""
    return sm_count // 3 + 1


def runs_in_tiles(head_size: int, arch: int) -> bool:
    """Before sm_70, a block's warps may not wait at a barrier from different lines."""
    return head_size == HEAD_SIZE and arch >= 70


@dataclass(frozen=True)
class TiledBuild:
    """One build: a recurrence's pass forwards and its pass backwards, in one tile."""

    recurrence: str
    tile: Tile

    @cached_property
    def op(self) -> Op:
        """What the backend launches them as."""
        name = f"{self.recurrence}_{self.tile.name}"
        return replace(multihead_op(self.recurrence, HEAD_SIZE), name=name, is_multihead=False)

    @property
    def defines(self) -> tuple[str, ...]:
        values = {
            "VERSION": self.recurrence.removeprefix("wkv"),
            "BY_KEY": int(self.tile.by_key),
            "SUMMED": self.tile.summed,
            "OWNED": self.tile.owned,
            "WIDTH": self.tile.width,
            "CONSUMER_UNROLL": self.tile.unroll,
            "SPAN": SPAN,
            "FORWARD_KERNEL": f"{self.op.name}_forward",
            "BACKWARD_KERNEL": f"{self.op.name}_backward",
        }
        return tuple(f"-D{name}={value}" for name, value in values.items())


TILED_BUILDS = {
    (name, tile): TiledBuild(name, tile) for name in ("wkv5", "wkv6", "wkv7") for tile in TILES
}
