"""How likely a model finds continuations, and whether it would choose them."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from rwkvtrain.base.errors import RunError
from rwkvtrain.data.rows import collate
from rwkvtrain.models.interface import Model
from rwkvtrain.models.loss import SLICE_LOGITS

Tokens = tuple[int, ...]


@dataclass(frozen=True)
class Question:
    """Continuations that differ only in their last token, as in multiple choice, share inputs."""

    inputs: Tokens
    scored: int  # how many tokens each continuation has
    endings: Tokens


@torch.no_grad()
def score(model: Model, questions: Sequence[Question]) -> list[list[tuple[float, bool]]]:
    """For each ending: the continuation's log-probability, and whether it is the greedy one."""
    # Padding lies to the right, where no scored token sees it.
    padded, _ = collate([(np.array(q.inputs), np.array(q.inputs)) for q in questions])
    tokens = torch.from_numpy(padded).to(next(model.parameters()).device)
    outputs = model.hidden(tokens)[0] if model.plain_head else model.logits(tokens)
    head = model.head if model.plain_head else torch.nn.Identity()
    size, results = max(1, SLICE_LOGITS // model.spec.vocab_size), []
    for question, inputs, output in zip(questions, tokens, outputs, strict=True):
        last = len(question.inputs) - 1
        nats, greedy = 0.0, True
        for start in range(last + 1 - question.scored, last, size):
            stop = min(start + size, last)
            logs, best = _judge(head(output[start:stop]), inputs[start + 1 : stop + 1, None])
            nats, greedy = nats + logs.sum().item(), greedy and bool(best.all())
        logs, best = _judge(head(output[last : last + 1]), tokens.new_tensor([question.endings]))
        pairs = zip(logs[0].tolist(), best[0].tolist(), strict=True)
        results.append([(nats + log, greedy and is_best) for log, is_best in pairs])
    return results


def _judge(logits: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
    logs = logits.float().log_softmax(-1).gather(-1, targets).double()
    if logs.isnan().any():
        raise RunError("The model's output is not finite. Try --precision fp32.")
    return logs, logits.argmax(-1, keepdim=True) == targets
