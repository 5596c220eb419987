"""Continue several prompts at once, each as it would be continued alone."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from rwkvtrain.config.settings import Settings
from rwkvtrain.inference import generation
from rwkvtrain.inference.prefix_cache import PrefixCache
from rwkvtrain.inference.sampling import TokenSampler
from rwkvtrain.models.gpt_kernels import portable_kernels
from rwkvtrain.models.huggingface import HuggingFaceModel
from rwkvtrain.models.interface import Model

# Of a task's generation_kwargs, those that our own sampler carries out, with lm-eval's defaults.
SAMPLING = {"temperature": 1.0, "top_p": 1.0, "top_k": 0, "repetition_penalty": 1.0}


class Generation:
    """One text, as it grows."""

    def __init__(self, model: Model, prompt: list[int], stops: Sequence[str], seed: int) -> None:
        self.prompt, self.seed = prompt, seed
        self.tokens: list[int] = []
        self.finished = False
        self._tokenizer, self._ends = model.tokenizer, generation.end_tokens(model)
        self._stops = [stop for stop in stops if stop]

    def add(self, token: int) -> None:
        if self.finished or token in self._ends:
            self.finished = True
        elif token < self._tokenizer.vocab_size:  # the ids beyond are padding, and spell nothing
            self.tokens.append(token)
            text = self._tokenizer.decode(self.tokens)
            self.finished = any(stop in text for stop in self._stops)


@torch.no_grad()
def complete(
    model: Model, generations: list[Generation], max_new_tokens: int, options: dict[str, Any]
) -> None:
    """`options` are a task's generation_kwargs, which are transformers' own."""
    if isinstance(model, HuggingFaceModel):
        _with_transformers(model, generations, max_new_tokens, options)
    else:
        _from_states(model, generations, max_new_tokens, options)


def _from_states(
    model: Model, generations: list[Generation], max_new_tokens: int, options: dict[str, Any]
) -> None:
    """Padding would enter a recurrent state, so each prompt is read alone. Then they go in step."""
    asked: dict[str, Any] = {name: options.get(name) or usual for name, usual in SAMPLING.items()}
    if not options["do_sample"]:
        asked["temperature"] = 0.0
    settings, vocab_size = Settings(**asked), model.tokenizer.vocab_size
    samplers = [
        TokenSampler(text.prompt, vocab_size, dataclasses.replace(settings, seed=text.seed))
        for text in generations
    ]
    caches = [PrefixCache(model) for _ in generations]
    logits = torch.stack(
        [r.prefill(text.prompt) for r, text in zip(caches, generations, strict=True)]
    )
    state = _joined([cache.state for cache in caches])
    for step in range(1, max_new_tokens + 1):
        drawn = [sampler.draw(row) for sampler, row in zip(samplers, logits.cpu(), strict=True)]
        for text, token in zip(generations, drawn, strict=True):
            text.add(token)
        if step == max_new_tokens or all(text.finished for text in generations):
            break
        output, state = model(torch.tensor(drawn, device=logits.device)[:, None], state)
        logits = output[:, -1]


def _joined(states: Sequence[Any]) -> Any:
    """States of one row each, as that of a batch."""
    if isinstance(states[0], Tensor):
        return torch.cat(list(states))
    if isinstance(states[0], dict):
        return {key: _joined([state[key] for state in states]) for key in states[0]}
    return [_joined(parts) for parts in zip(*states, strict=True)]


def _with_transformers(
    model: HuggingFaceModel,
    generations: list[Generation],
    max_new_tokens: int,
    options: dict[str, Any],
) -> None:
    """It knows how each architecture masks padding on the left, and counts positions after it."""
    width, device = max(len(text.prompt) for text in generations), model.inner.device
    tokens = torch.tensor([[0] * (width - len(d.prompt)) + d.prompt for d in generations])
    mask = torch.tensor([[0] * (width - len(d.prompt)) + [1] * len(d.prompt) for d in generations])

    def finished(so_far: Tensor, *_: object, **__: object) -> Tensor:
        for text, token in zip(generations, so_far[:, -1].tolist(), strict=True):
            text.add(token)
        return torch.tensor([text.finished for text in generations], device=device)

    if not options["do_sample"]:
        options = {name: value for name, value in options.items() if name != "temperature"}
    torch.manual_seed(generations[0].seed)
    generate = portable_kernels()(model.inner.generate)
    generate(
        input_ids=tokens.to(device),
        attention_mask=mask.to(device),
        max_new_tokens=max_new_tokens,
        stopping_criteria=[finished],
        pad_token_id=0,
        use_cache=True,
        **options,
    )
