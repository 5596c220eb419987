"""One short forward of a transformers model as it is loaded, to learn what no config tells."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from rwkvtrain.base.mapped import MappedFiles

# Two texts that differ only in their last token. Low ids are in any vocabulary.
_TOKENS = ((3, 4, 5), (3, 4, 6))


@dataclass(frozen=True)
class Trial:
    """The defaults are for a model on the meta device, which cannot be tried."""

    has_linear_lm_head: bool = True  # whether the logits are exactly `head(hidden)`
    is_causal: bool = True
    mean_logit: float = 0.0
    attention_score: float = 0.0  # the size that a quarter of the layers reach
    # By name: the modules that a text never calls, and those that give anything but a plain result.
    idle: frozenset[str] = frozenset()
    giving_more: frozenset[str] = frozenset()


class _AttentionScores(TorchFunctionMode):
    """Notes each layer's largest score, which fused attention does not give out."""

    def __init__(self) -> None:
        super().__init__()
        self._peaks: list[float] = []

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: object,
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        kwargs = kwargs or {}
        if func is F.scaled_dot_product_attention:
            given = dict(zip(("query", "key"), args, strict=False)) | kwargs
            self._peaks.append(_largest_score(given["query"], given["key"], given.get("scale")))
        return func(*args, **kwargs)

    @property
    def upper_quartile(self) -> float:
        """So that one odd layer does not speak for a deep model."""
        peaks = sorted(self._peaks, reverse=True)
        return peaks[(len(peaks) - 1) // 4] if peaks else 0.0


def _largest_score(query: Tensor, key: Tensor, scale: float | None) -> float:
    key = key.repeat_interleave(query.shape[-3] // key.shape[-3], dim=-3)
    products = query.float() @ key.float().mT
    return float(products.abs().max()) * (scale or query.shape[-1] ** -0.5)


@torch.no_grad()
def run(inner: Any) -> Trial:
    tokens, head = torch.tensor(_TOKENS), inner.get_output_embeddings()
    names = {module: name for name, module in inner.named_modules()}
    outputs: dict[nn.Module, bool] = {}  # whether each was plain
    at_head: list[Tensor] = []
    scores = _AttentionScores()

    def note(module: nn.Module, inputs: tuple[Tensor, ...], output: object) -> Tensor | None:
        outputs[module] = isinstance(output, Tensor) and _is_shaped_as_a_product(module, output)
        if module is not head or not isinstance(head, nn.Linear) or not isinstance(output, Tensor):
            return None
        # Large logits in the head's place show whether the model alters them.
        planted = torch.linspace(-200, 200, output.numel()).view_as(output).to(output)
        at_head.extend([inputs[0], output, planted])
        return planted.clone()

    with _pages_released(inner):
        with scores, ExitStack() as stack:
            for module in names:
                stack.enter_context(module.register_forward_hook(note))
            logits = inner(input_ids=tokens, use_cache=False).logits
        keeps_logits = len(at_head) == 3 and torch.equal(at_head[2].to(logits), logits)
        has_linear_lm_head = keeps_logits and _gives_hidden(inner, tokens, at_head[0])
    first, second = (at_head[1] if at_head else logits).float()
    # Rounding may differ between two rows of a batch, but far less than another token's effect.
    leak, effect = (first - second)[:-1].norm(), (first - second)[-1].norm()
    return Trial(
        has_linear_lm_head=has_linear_lm_head,
        mean_logit=float(first.mean()),
        attention_score=scores.upper_quartile,
        is_causal=not leak > _leak_tolerance(logits.dtype) * effect,
        idle=frozenset(name for module, name in names.items() if module not in outputs),
        giving_more=frozenset(names[module] for module, is_one in outputs.items() if not is_one),
    )


def _is_shaped_as_a_product(module: nn.Module, output: Tensor) -> bool:
    """Some subclasses of `Linear` multiply each group of their inputs by a part of the weight."""
    return not isinstance(module, nn.Linear) or output.shape[-1] == module.out_features


def _leak_tolerance(dtype: torch.dtype) -> float:
    return 1e-4 if dtype.itemsize >= 4 else 0.1


def _gives_hidden(inner: Any, tokens: Tensor, at_head: Tensor) -> bool:
    if inner.base_model is inner:
        return False
    try:
        return torch.equal(inner.base_model(input_ids=tokens, use_cache=False)[0], at_head)
    except Exception:  # some can only be called through their head
        return False


@contextmanager
def _pages_released(inner: nn.Module) -> Iterator[None]:
    """A forward reads every weight, and the host may have no room for them all."""
    mapped = MappedFiles()

    def release(layer: nn.Module, *_: object) -> None:
        for weight in layer.parameters(recurse=False):
            mapped.release(weight)

    with ExitStack() as stack:
        for layer in inner.modules():
            stack.enter_context(layer.register_forward_hook(release))
        yield
