import pytest
import torch

import rwkvtrain
from rwkvtrain.base.errors import UserError
from tests.models.live import live_model

DEEP_EMBED = ["ffn.s0", "ffn.s1", "ffn.s2", "ffn.s_emb.weight", "ffn.s_emb_x.weight"]
ITS_ATTENTION = ["qkv.qq.weight", "qkv.k1", "qkv.k_emb.weight", "qkv.v_emb_x.weight", "qkv.x_q"]


@pytest.mark.parametrize(
    ("extra", "variant"), [(DEEP_EMBED, "RWKV-7a"), (DEEP_EMBED + ITS_ATTENTION, "RWKV-7b")]
)
def test_deep_embed_models_are_refused_by_name(tmp_path, extra, variant):
    weights = live_model("RWKV-7").state_dict()
    weights |= {f"blocks.{layer}.{key}": torch.zeros(4, 4) for layer in (0, 1) for key in extra}
    torch.save(weights, tmp_path / "model.pth")
    with pytest.raises(UserError, match=f"is an {variant} .* not supported. Use a plain RWKV-7"):
        rwkvtrain.load_model(tmp_path / "model.pth")
