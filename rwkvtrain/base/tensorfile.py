"""Write safetensors files a tensor at a time. The library would need them all in memory."""

import json
import math
import struct
from collections.abc import Iterator, Mapping
from pathlib import Path

from torch import Tensor

Shapes = Mapping[str, tuple[int, ...]]


def is_finite(tensor: Tensor) -> bool:
    # A finite sum proves it in one pass and without scratch memory. A sum may overflow, though.
    return bool(tensor.sum().isfinite() or tensor.isfinite().all())


def plan_shards(stem: str, shapes: Shapes, limit: float) -> dict[str, Shapes]:
    """File names with their fp32 tensors, in order. Only a lone tensor may exceed `limit` bytes."""
    shards: list[dict[str, tuple[int, ...]]] = [{}]
    used = 0
    for name, shape in shapes.items():
        size = 4 * math.prod(shape)
        if shards[-1] and used + size > limit:
            shards.append({})
            used = 0
        shards[-1][name] = shape
        used += size
    if len(shards) == 1:
        return {f"{stem}.safetensors": shards[0]}
    return {
        f"{stem}-{number:05}-of-{len(shards):05}.safetensors": shard
        for number, shard in enumerate(shards, 1)
    }


def write(path: Path, shapes: Shapes, tensors: Iterator[Tensor]) -> None:
    """Take one tensor from `tensors` for each entry of `shapes`."""
    header, offset = {}, 0
    for name, shape in shapes.items():
        end = offset + 4 * math.prod(shape)
        header[name] = {"dtype": "F32", "shape": shape, "data_offsets": [offset, end]}
        offset = end
    text = json.dumps({"__metadata__": {"format": "pt"}} | header).encode()
    text += b" " * (-len(text) % 8)
    with path.open("wb") as file:
        file.write(struct.pack("<Q", len(text)) + text)
        for shape in shapes.values():
            array = next(tensors).float().cpu().contiguous().numpy()
            file.write(array.reshape(shape).astype("<f4", copy=False).data)
