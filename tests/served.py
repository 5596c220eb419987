"""Tokenizers and models as transformers saves and serves them, small enough for any test."""

import functools
import json

import tokenizers
import torch
import transformers

from rwkvtrain.data.readers.english import english_text

SPECIAL_TOKENS = ["<unk>", "<s>", "</s>", "<|open|>", "<|close|>"]
VOCAB_SIZE = 520

_CALLS = (
    "{% for call in m.tool_calls or [] %}<call>{{ call.function.name }}"
    "{{ call.function.arguments | tojson }}</call>{% endfor %}"
)
_TOOLS = "{% if tools %}<|open|>tools\n{{ tools | tojson }}<|close|>{% endif %}"
_ASK = "{% if add_generation_prompt %}<|open|>assistant\n{% endif %}"
# Each has a habit of some published template.
TEMPLATES = {
    "plain": "{{ bos_token }}{% for m in messages %}<|open|>{{ m.role }}\n{{ m.content }}<|close|>"
    "{% endfor %}" + _ASK,
    "tools": "{{ bos_token }}" + _TOOLS + "{% for m in messages %}<|open|>{{ m.role }}\n"
    "{{ m.content or '' }}" + _CALLS + "<|close|>{% endfor %}" + _ASK,
    "always asks": "{% for m in messages %}<|open|>{{ m.role }}\n{{ m.content }}<|close|>"
    "{% endfor %}<|open|>assistant\n",
    # The end token comes once, after everything.
    "last eos": _TOOLS + "{% for m in messages %}<|open|>{{ m.role }}\n{{ m.content or '' }}"
    + _CALLS + "<|close|>{% endfor %}"
    "{% if add_generation_prompt %}<|open|>assistant\n{% else %}{{ eos_token }}{% endif %}",
    # Reasoning is rewritten, and kept in the last turn only.
    "thinking": _TOOLS + "{% for m in messages %}<|open|>{{ m.role }}\n"
    "{% set parts = (m.content or '').split('</think>') %}"
    "{% if m.role == 'assistant' and loop.last %}<think>"
    "{{ m.reasoning_content or (parts[0].replace('<think>', '') | trim if parts[1:] else '') }}"
    "</think>{% endif %}{{ parts[-1] | trim }}" + _CALLS + "<|close|>{% endfor %}" + _ASK,
    # No generation prompt; the tools move to the last question; roles must alternate.
    "instructions": "{{ bos_token }}{% set asks = messages | selectattr('role', 'eq', 'user') "
    "| list %}{% for m in messages %}{% if m.role == 'user' %}"
    "{% if tools and m is sameas asks[-1] %}[TOOLS]{{ tools | tojson }}{% endif %}"
    "[ASK]{{ m.content }}[/ASK]{% elif m.role == 'tool' %}"
    "{% if not loop.previtem.tool_calls %}{{ raise_exception('no call') }}{% endif %}"
    "[RESULT]{{ m.content }}[/RESULT]{% else %}{{ m.content or '' }}" + _CALLS
    + "{{ eos_token }}{% endif %}{% endfor %}",
}  # fmt: skip


@functools.cache
def _llama_style():
    """As Llama 2's file is: a space before every stretch of text, and BOS before all."""
    bpe = tokenizers.Tokenizer(tokenizers.models.BPE(unk_token="<unk>"))
    steps = [tokenizers.normalizers.Prepend("▁"), tokenizers.normalizers.Replace(" ", "▁")]
    bpe.normalizer = tokenizers.normalizers.Sequence(steps)
    trainer = tokenizers.trainers.BpeTrainer(vocab_size=250, special_tokens=SPECIAL_TOKENS)
    bpe.train_from_iterator(english_text()[:20_000].split(), trainer)
    bpe.post_processor = tokenizers.processors.TemplateProcessing("<s> $A", None, [("<s>", 1)])
    spaces = [tokenizers.decoders.Replace("▁", " "), tokenizers.decoders.ByteFallback()]
    bpe.decoder = tokenizers.decoders.Sequence([*spaces, tokenizers.decoders.Fuse()])
    definition = json.loads(bpe.to_str())
    vocabulary = definition["model"]["vocab"]
    vocabulary |= {f"<0x{byte:02X}>": len(vocabulary) + byte for byte in range(256)}
    definition["model"] |= {"byte_fallback": True, "fuse_unk": True}
    return json.dumps(definition)


def write_tokenizer(folder, template=None, **config):
    """In the layout of transformers 4, as most published models are. Returns transformers' own."""
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "tokenizer.json").write_text(_llama_style(), encoding="utf-8")
    special = {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"}
    config = {"tokenizer_class": "LlamaTokenizer", "legacy": False} | special | config
    if template:
        config["chat_template"] = TEMPLATES.get(template, template)
    (folder / "tokenizer_config.json").write_text(json.dumps(config, indent=1))
    (folder / "special_tokens_map.json").write_text(json.dumps(special))
    return transformers.AutoTokenizer.from_pretrained(folder)


def write_model(folder, kind="llama", **options):
    sizes = {"vocab_size": VOCAB_SIZE, "hidden_size": 32, "num_hidden_layers": 2}
    sizes |= {"num_attention_heads": 4, "max_position_embeddings": 256}
    sizes |= {"bos_token_id": 1, "eos_token_id": 2, "pad_token_id": None}
    if kind == "llama":
        sizes["intermediate_size"] = 48
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **sizes | options)
    model = transformers.AutoModelForCausalLM.from_config(config).eval()
    with torch.no_grad():
        for parameter in model.parameters():
            parameter += 0.1 * torch.randn_like(parameter)
    model.save_pretrained(folder)
    return model
