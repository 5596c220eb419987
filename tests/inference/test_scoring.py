import numpy as np
import pytest
import torch

import rwkvtrain
from rwkvtrain.data.rows import IGNORE
from rwkvtrain.inference import scoring
from tests import served
from tests.models.live import live_model


@pytest.fixture(params=["RWKV-7", "phi", "cohere"])  # a plain head, one with a bias, altered logits
def model(request, tmp_path):
    if request.param == "RWKV-7":
        torch.save(live_model("RWKV-7").state_dict(), tmp_path / "model.pth")
    else:
        served.write_tokenizer(tmp_path)
        served.write_model(tmp_path, request.param, intermediate_size=48)
    return rwkvtrain.load_model(tmp_path)


def test_each_row_gets_its_own_log_probability(model):
    texts = ["The value", "of", "an expression is an object"]
    rows, expected = [], []
    for text in texts:
        ids = model.tokenizer.encode(f"So {text}").astype(np.int64)
        rows.append((ids[:-1], np.append(IGNORE, ids[2:])))
        logs = model(torch.tensor(ids[None])).logits[0].log_softmax(-1)
        expected.append(sum(logs[at - 1, ids[at]].item() for at in range(2, len(ids))))
    assert scoring.log_probabilities(model, rows, 2) == pytest.approx(expected, abs=1e-4)
