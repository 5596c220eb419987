"""Runs the tiled WKV kernels in the tiles of any card, whatever the card at hand."""

from unittest import mock

import torch

from rwkvtrain.ops import wkv_glue, wkv_tiles
from rwkvtrain.ops.catalogue import multihead_op
from tests.ops.cases import assert_matches_float64

# Between them they have every tile and every type. Each further pairing would cost two builds.
CASES = {
    "few heads": (wkv_tiles.BY_VALUE_FEW_HEADS, wkv_tiles.BY_KEY_VOLTA, torch.float32),
    "volta": (wkv_tiles.BY_VALUE_VOLTA, wkv_tiles.BY_KEY_VOLTA, torch.float16),
    "ampere": (wkv_tiles.BY_VALUE, wkv_tiles.BY_KEY, torch.bfloat16),
}


def assert_tiles_match_float64(backend, name, case, shape, **options):
    *tiles, dtype = CASES[case]
    with mock.patch.object(wkv_glue, "choose_tiles", return_value=tiles) as choose:
        assert_matches_float64(backend, multihead_op(name, 64), shape, dtype, **options)
    assert choose.called
