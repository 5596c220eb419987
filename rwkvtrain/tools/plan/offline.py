"""The forecast for hardware that is not here. No weight is loaded."""

import dataclasses
from pathlib import Path

import torch

from rwkvtrain.base import console, hub
from rwkvtrain.base.errors import UserError
from rwkvtrain.config.sections import NF4
from rwkvtrain.config.settings import AUTO_BATCH, Settings
from rwkvtrain.data import loading, training_data
from rwkvtrain.data.tokenization import added_tokens, vocabulary
from rwkvtrain.data.tokenization.tokenizers import Tokenizer
from rwkvtrain.data.tokenization.train_bpe import DEFAULT_BPE_SIZE
from rwkvtrain.engine.zero_config import EngineConfig
from rwkvtrain.inference import model_loading
from rwkvtrain.models import adapters, huggingface, new_rows
from rwkvtrain.models.families import new_spec
from rwkvtrain.models.interface import Model
from rwkvtrain.models.io import fla, opening, weights
from rwkvtrain.models.spec import GPT, RWKV4, Adapter, ModelSpec
from rwkvtrain.models.stack import LanguageModel
from rwkvtrain.planning import batching, cards
from rwkvtrain.planning.costs import Costs, Setup
from rwkvtrain.planning.forecast import DataSize, Forecast
from rwkvtrain.planning.workload import Workload
from rwkvtrain.training import limits, resolve

# The .pth files that recipes name, by the start of their name: they have no config to ask.
_PUBLISHED = {
    "ridger/SpikeGPT-OpenWebText-216M": Settings(
        model_type="SpikeGPT", n_layer=18, n_embd=768, vocab_size=50277
    ),
    "BlinkDL/rwkv-7-world/RWKV-x070-World-0.4B": Settings(
        model_type="RWKV-7", n_layer=24, n_embd=1024, vocab_size=65536
    ),
    "BlinkDL/rwkv-7-world/RWKV-x070-World-2.9B": Settings(
        model_type="RWKV-7", n_layer=32, n_embd=2560, vocab_size=65536
    ),
    "BlinkDL/rwkv-6-world/RWKV-x060-World-7B": Settings(
        model_type="RWKV-6", n_layer=32, n_embd=4096, vocab_size=65536
    ),
}


@dataclasses.dataclass(frozen=True)
class _Outline:
    spec: ModelSpec
    folder: Path | None = None  # with a GPT-style model's config
    ctx_len: int | None = None
    tokenizer: str | None = None  # where its own may be
    adapter: Adapter | None = None  # that the run would go on training


def forecast(settings: Settings) -> Forecast:
    processes, card = cards.parse(settings.gpus or "")
    config = EngineConfig.read(settings, on_cpu=not torch.cuda.is_available())
    settings = resolve.with_precision(config.apply(settings, processes), config, card.capability)
    outline = _read_outline(settings) if settings.load_model else None
    if outline and outline.adapter:
        settings = resolve.with_adapter(settings, outline.adapter)
    adapting = adapters.wanted(settings.adapting, has_base=bool(settings.load_model))
    if outline:
        settings = settings.with_defaults(ctx_len=outline.ctx_len or settings.ctx_len)
    limits.check_combinations(settings, config.stage)
    data, vocab_size, new_ids = _measure_data(settings, outline)
    outline = outline or _Outline(new_spec(settings.model, vocab_size))
    model_loading.check_window(outline.spec, settings)
    with torch.device("meta"):
        model = _skeleton(outline, settings)
        if new_ids:
            new_rows.grow(model, max(new_ids) + 1)
        if adapting:
            adapters.attach(model, adapters.new_adapter(settings.adapting, "", "", new_ids))
        if settings.quant == NF4:
            opening.quantize(model, torch.device("meta"))
    console.say(f"Model: {opening.describe(model)}")
    settings = resolve.with_model_defaults(settings, model.spec)
    costs = Costs(
        settings,
        Workload.of(model),
        Setup.of(card, processes, config),
        ragged=bool(data.lengths),
    )
    if settings.batch_size == AUTO_BATCH:
        largest = costs.largest_batch(batching.most_useful(settings, processes, data.windows))
        costs = dataclasses.replace(
            costs, settings=batching.with_batch(settings, largest, processes)
        )
    return Forecast(costs, data)


def _read_outline(settings: Settings) -> _Outline:
    name = settings.load_model or ""
    path = Path(name).expanduser()
    if not (path / weights.RECORD).is_file() and (found := _from_config(name, path)):
        return found
    if path.exists():
        stored = opening.read_stored(settings.model)
        spec = next(
            s for s in (stored.spec, *stored.spec.readings()) if s.agrees_with(settings.model)
        )
        own = str(stored.tokenizer_folder) if stored.tokenizer else None
        adapter = resolve.continued_adapter(settings, stored)
        return _Outline(spec, stored.innermost.paths[0].parent, stored.ctx_len, own, adapter)
    for start, sizes in _PUBLISHED.items():
        if name.startswith(start):
            chosen = {name: getattr(sizes, name) for name in ("model_type", "n_layer", "n_embd")}
            return _Outline(new_spec(settings.with_choices(**chosen).model, sizes.vocab_size or 0))
    if {"n_layer", "n_embd"} <= settings.given:
        return _Outline(new_spec(settings.model, _vocabulary_size(settings)))
    place = hub.split_id(name)
    config = place and not place[1] and hub.download(place[0], huggingface.CONFIG, "--load_model")
    if config and (found := _from_config(name, config.parent)):
        return found
    raise UserError(
        f"--load_model {name} is not here, so its sizes are unknown. For the plan, add "
        "--model_type, --n_layer, --n_embd and --tokenizer."
    )


def _from_config(name: str, folder: Path) -> _Outline | None:
    if not (config := huggingface.read_config(folder / huggingface.CONFIG)):
        return None
    if config["model_type"] == fla.MODEL_TYPE:
        return _Outline(fla.spec_of(name, config))
    spec = huggingface.spec_of(name, folder)
    if config["model_type"] != "rwkv":
        return _Outline(spec, folder, huggingface.default_window(spec), name)
    sizes = Settings(model_type=RWKV4, n_layer=spec.n_layer, n_embd=spec.n_embd)
    return _Outline(new_spec(sizes.model, spec.vocab_size), tokenizer=name)


def _vocabulary_size(settings: Settings) -> int:
    """Without a look at the data."""
    name = (settings.tokenizer or "bytes").lower()
    assumed = {"neox": 50277, "char": 256, "bpe": DEFAULT_BPE_SIZE}
    if size := settings.vocab_size or assumed.get(name):
        return size
    return vocabulary.load(settings.tokenizer or name).vocab_size


def _measure_data(settings: Settings, outline: _Outline | None) -> tuple[DataSize, int, list[int]]:
    """With the size of its vocabulary, and the ids of added tokens."""
    if settings.data_tokens:
        windows = (settings.data_tokens - 1) // settings.ctx_len
        held = round(windows * (settings.valid_fraction or 0))
        if windows <= held:
            raise UserError("--data_tokens is less than one window. Raise it, or lower --ctx_len.")
        size = outline.spec.vocab_size if outline else _vocabulary_size(settings)
        added = added_tokens.read(settings.add_tokens) if settings.add_tokens else []
        new_ids = list(range(size, size + len(added)))
        return DataSize(windows - held, settings.ctx_len, held), size, new_ids
    if not settings.data_file:
        raise UserError("No data. Pass --data_file, or its size as --data_tokens.")
    tokenizer = _tokenizer(settings, outline)
    extended = loading.with_added_tokens(settings.data, tokenizer, has_model=bool(outline))
    data = training_data.load(settings.data, extended.tokenizer)
    return DataSize.of(data), tokenizer.vocab_size, list(extended.pieces)


def _tokenizer(settings: Settings, outline: _Outline | None) -> Tokenizer:
    if not outline:
        return loading.choose_tokenizer(settings.data, None)
    wanted = outline.tokenizer and (settings.tokenizer or "char").lower() in vocabulary.LEARNED
    own = vocabulary.load(outline.tokenizer or "") if wanted else None
    return loading.choose_tokenizer(
        settings.data, loading.ModelVocabulary(outline.spec.vocab_size, own)
    )


def _skeleton(outline: _Outline, settings: Settings) -> Model:
    if outline.spec.family != GPT:
        return LanguageModel(outline.spec)
    if outline.folder:
        return huggingface.HuggingFaceModel.from_config(outline.spec, outline.folder)
    return huggingface.HuggingFaceModel.from_scratch(outline.spec, settings.model)
