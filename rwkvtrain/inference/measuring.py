"""The work of `evaluate`: load a model once, for a text, for lm-eval's tasks or for both."""

from typing import Any

import torch

from rwkvtrain.base import caller, extras, hardware
from rwkvtrain.config.settings import AUTO_BATCH, Settings
from rwkvtrain.engine.rendezvous import Rendezvous, World
from rwkvtrain.inference import model_loading, perplexity
from rwkvtrain.models.interface import Model
from rwkvtrain.models.io import opening
from rwkvtrain.ops import cpu_runtime
from rwkvtrain.planning import batching, out_of_memory


@caller.isolated()
# lm-eval would fetch a metric that it lacks from the Hub, as a script, and run it.
@caller.environment_default("HF_EVALUATE_OFFLINE", "1")
def evaluate(settings: Settings, flag: str | None) -> dict[str, Any]:
    """`flag` names the text's sources, if there is a text."""
    with Rendezvous(World.from_environment(), settings.timeout) as rendezvous:
        settings, device, stored = model_loading.for_inference(settings)
        text = perplexity.read_text(settings, flag, stored) if flag else None
        tokenizer = text.tokenizer if text else model_loading.tokenizer_of(stored, settings)
        tasks = _load_tasks(settings) if settings.tasks else None
        backend = model_loading.start_kernels(settings, device, stored.spec)
        with out_of_memory.memory_explained(settings, training=False), cpu_runtime.tuned(backend):
            model = model_loading.open_stored(
                stored,
                settings,
                device,
                lambda: text.windows if text else opening.english_rows(tokenizer),
            )
            model.tokenizer = tokenizer
            protocol: dict[str, Any] = {
                "model_type": model.spec.model_type,
                "spike_embedding": model.spec.spike_embedding,
                "tokenizer": tokenizer.kind,
                "tokenizer_hash": tokenizer.fingerprint,
                "bos": list(tokenizer.start_of_document) or None,
                "precision": settings.precision,
                **(text.protocol if text else {}),
            }
            shared = protocol | {"tasks": settings.tasks, "limit": settings.limit}
            rendezvous.agree({key: str(value) for key, value in shared.items()})
            size = _batch_size(model, settings, device, rendezvous)
            model.cast(device, hardware.DTYPES[settings.precision]).eval()
            result: dict[str, Any] = {}
            if tasks:
                from rwkvtrain.inference.benchmarks import harness, lm_eval_model

                lm = lm_eval_model.LmEvalModel(model, settings, size, rendezvous)
                result["tasks"], protocol["tasks"] = harness.run(lm, tasks, settings.limit)
            if text and flag:
                result = perplexity.measure(model, text, settings, size, rendezvous) | result
                protocol |= {"bytes": result.pop("bytes"), "words": result.pop("words")}
                protocol["data"] = list(getattr(settings, flag))
    return result | {"protocol": protocol | {"kernel": backend.name}}


def _load_tasks(settings: Settings) -> dict[str, Any]:
    extras.require("lm_eval", "tasks", "--tasks")
    from rwkvtrain.inference.benchmarks import tasks

    return tasks.load(settings.tasks, settings.task_dir)


def _batch_size(
    model: Model, settings: Settings, device: torch.device, rendezvous: Rendezvous
) -> int:
    if settings.batch_size != AUTO_BATCH:
        return settings.batch_size
    return min(
        rendezvous.all_gather("batch", batching.largest_for_scoring(model, settings, device))
    )
