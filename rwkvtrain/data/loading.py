"""What commands ask of the data layer: the tokenizer, and the parts that their flags name."""

from dataclasses import dataclass

from rwkvtrain import console
from rwkvtrain.config import Settings
from rwkvtrain.data import binidx, cache, rows, sources, vocabulary
from rwkvtrain.data.corpus import Corpus, TextCounter
from rwkvtrain.data.rows import Examples, Part, Rows
from rwkvtrain.data.tokenizers import ByteTokenizer, Tokenizer
from rwkvtrain.errors import UserError

SPLITS = {"data_file": "train", "valid_file": "valid", "test_file": "test"}


@dataclass(frozen=True)
class ModelVocabulary:
    """What a loaded model says about its tokenizer."""

    size: int
    tokenizer: Tokenizer | None


@dataclass(frozen=True)
class TrainingData:
    train: Part
    rows: Rows
    valid: Rows | None
    test: Rows | None
    test_part: Part | None
    fingerprints: dict[str, str]  # by flag


def choose_tokenizer(
    settings: Settings, model: ModelVocabulary | None, flag: str = "data_file", split: str = "train"
) -> Tokenizer:
    """The one asked for; else the model's own, the data's own, or bytes."""
    name, own = settings.tokenizer, model.tokenizer if model else None
    learned = vocabulary.LEARNED.get((name or "").lower())
    if own and (name is None or learned == own.kind):
        return own
    if name and learned:
        if not getattr(settings, flag) or (model and learned != "char"):
            raise UserError(
                f"--tokenizer {name} is learned from the data of a new run. "
                "Pass the tokenizer's file that this model was trained with."
            )
        found = sources.expand(getattr(settings, flag), settings, split)
        tokenizer = _prepared_with(found, learned) or cache.learned_tokenizer(
            name.lower(), found, settings, model.size if model else None
        )
    elif name:
        tokenizer = vocabulary.load(name)
    elif model:
        if model.size not in vocabulary.BY_VOCAB_SIZE:
            raise UserError(
                f"The model has {model.size:,} tokens and does not record its tokenizer. Pass "
                "--tokenizer with its tokenizer.json, or with vocab.json for a character model."
            )
        console.say(f"Tokenizer: {vocabulary.BY_VOCAB_SIZE[model.size]}, from the model's size")
        tokenizer = vocabulary.load(vocabulary.BY_VOCAB_SIZE[model.size])
    else:
        found = sources.expand(getattr(settings, flag), settings, split)
        tokenizer = _prepared_with(found) or ByteTokenizer()
    if model:
        _check_fit(tokenizer, model, name)
    return tokenizer


def load(settings: Settings, flag: str, tokenizer: Tokenizer, split: str = "") -> Corpus:
    found = sources.expand(getattr(settings, flag), settings, split or SPLITS[flag])
    return cache.load_corpus(found, tokenizer, settings)


def load_training_data(settings: Settings, tokenizer: Tokenizer) -> TrainingData:
    listed = {
        flag: sources.expand(words, settings, split)
        for flag, split in SPLITS.items()
        if (words := getattr(settings, flag))
    }
    corpora = {flag: cache.load_corpus(listed[flag], tokenizer, settings) for flag in listed}
    parts = {flag: Part.whole(corpus) for flag, corpus in corpora.items()}
    _warn_of_leaks(listed)
    if settings.valid_fraction:
        held_out = rows.hold_out(corpora["data_file"], settings.valid_fraction)
        parts["data_file"], parts["valid_file"] = held_out
    ctx_len, found = settings.ctx_len, {}
    for flag, part in parts.items():
        name = " ".join(getattr(settings, flag)[:3]) or "--valid_fraction"
        if flag == "data_file":
            found[flag] = rows.training_rows(part, ctx_len, name)
        else:
            found[flag] = rows.scoring_rows(part, ctx_len, ctx_len, name)
        origin = "from the cache" if part.corpus.cached else "tokenised now"
        console.say(f"Data ({SPLITS[flag]}): {describe(part, found[flag])}; {origin}")
    fingerprints = {
        flag: f"{part.corpus.facts.fingerprint}[{part.start}:{part.stop}]"
        for flag, part in parts.items()
    }
    held = found.get("valid_file"), found.get("test_file"), parts.get("test_file")
    return TrainingData(parts["data_file"], found["data_file"], *held, fingerprints)


def _warn_of_leaks(listed: dict[str, list[sources.Source]]) -> None:
    paths = {flag: {source.path.resolve() for source in found} for flag, found in listed.items()}
    trained_on = paths.pop("data_file")
    for flag, held_out in paths.items():
        if both := held_out & trained_on:
            console.warn(
                f"{min(both)} is in both --data_file and --{flag}, so its score will look too "
                "good. Keep it out of --data_file."
            )


def describe(part: Part, found: Rows) -> str:
    size = found.summary() if isinstance(found, Examples) else console.count(len(found), "window")
    return f"{console.count(len(part.tokens), 'token')} in {size}"


def scored_text_size(part: Part, tokenizer: Tokenizer) -> tuple[int | None, int | None]:
    """(bytes after the first token, words and line ends). Chat data has neither."""
    facts, tokens = part.corpus.facts, part.tokens
    if facts.chat:
        return None, None
    size, words = facts.text_bytes, facts.words
    if size is None or len(tokens) < len(part.corpus.tokens):
        counter = TextCounter()
        for start in range(0, len(tokens), binidx.CHUNK):
            counter.add(tokenizer.to_bytes(tokens[start : start + binidx.CHUNK].tolist()))
        size, words = counter.bytes, counter.words
    return size - len(tokenizer.to_bytes(tokens[:1].tolist())), words


def _prepared_with(found: list[sources.Source], kind: str | None = None) -> Tokenizer | None:
    """The tokenizer beside a prefix that `rwkvtrain prepare` printed."""
    saved = vocabulary.saved_in(found[0].path.parent) if found[0].format == "binidx" else None
    return saved if saved and kind in (None, saved.kind) else None


def _check_fit(tokenizer: Tokenizer, model: ModelVocabulary, name: str | None) -> None:
    sizes = f"--tokenizer {name} has {tokenizer.vocab_size:,} tokens and the model {model.size:,}"
    if tokenizer.vocab_size > model.size:
        raise UserError(f"{sizes}. Pass the tokenizer that the model was trained with.")
    if model.tokenizer and model.tokenizer.fingerprint != tokenizer.fingerprint:
        console.warn(f"--tokenizer {name} is not the one that the model was trained with.")
    elif not model.tokenizer and tokenizer.vocab_size < 0.9 * model.size:
        console.warn(f"{sizes}. Is it the one that the model was trained with?")
