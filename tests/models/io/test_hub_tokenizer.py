"""The World and byte tokenizers, as transformers opens them from an exported folder."""

import pytest
from hypothesis import given
from hypothesis import strategies as st
from transformers import AutoTokenizer

from rwkvtrain import export
from rwkvtrain.data.readers.english import english_text
from rwkvtrain.data.tokenization import chat, vocabulary
from rwkvtrain.models.io import weights
from tests.models.io.helpers import with_heads

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module", params=[256, 65536])
def folder(request, tmp_path_factory):
    home = tmp_path_factory.mktemp("model")
    source = with_heads(home / "model.pth", head_size=8, heads=1, vocab_size=request.param)
    export.run(load_model=source, output=home / "folder")
    return home / "folder"


def test_the_tokens_are_ours(folder):
    ours, theirs = vocabulary.saved_in(folder), AutoTokenizer.from_pretrained(folder)
    assert weights.read_model(str(folder)).tokenizer.kind == ours.kind

    def compare(text):
        assert theirs(text).input_ids == ours.encode(text).tolist()
        assert theirs.decode(ours.encode(text).tolist()) == text or "\0" in text

    compare(english_text()[:20_000] + "三国演义 <s> \0\0" + " " * 300)
    given(st.text() | st.text("\n -=*.\\()[]?|the"))(compare)()
    turns = [{"role": "user", "content": "Snow?\n\nNow?"}]
    asked = theirs.apply_chat_template(turns, add_generation_prompt=True)
    assert asked.input_ids == chat.ask("Snow?\n\nNow?", ours)
    assert theirs.eos_token_id == ours.end_of_document
