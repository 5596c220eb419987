"""Continue a prompt."""

import itertools
import sys
from collections.abc import Iterator, Sequence
from contextlib import redirect_stdout

from rwkvtrain.base import console
from rwkvtrain.base.errors import UserError
from rwkvtrain.config import cli, flags
from rwkvtrain.config.settings import Settings


def generate(settings: Settings) -> Iterator[str]:
    """Load the model now; the text comes as it is drawn."""
    from rwkvtrain.base import hardware
    from rwkvtrain.data import loading
    from rwkvtrain.data.parts import Part
    from rwkvtrain.data.rows import Rows, scoring_rows
    from rwkvtrain.data.tokenization import chat
    from rwkvtrain.inference import sampling
    from rwkvtrain.models.io import opening, probe

    settings, device, stored = opening.for_inference(settings)
    tokenizer = loading.choose_tokenizer(settings, opening.vocabulary_of(stored))
    if settings.chat:
        prompt = chat.ask(settings.prompt, tokenizer)
    elif tokenizer.start_of_document and not (settings.prompt and "prompt" in settings.given):
        prompt = list(tokenizer.start_of_document)
    else:
        prompt = tokenizer.started(tokenizer.encode(settings.prompt or "\n")).tolist()
    if not prompt:
        raise UserError("The tokenizer makes no token of this prompt. Pass a longer --prompt.")
    loading.check_id(max(prompt), tokenizer, stored.spec.vocab_size, "--prompt")
    if tokenizer.unseen:
        console.warn(f"The vocabulary lacks {''.join(tokenizer.unseen)!r} from the prompt.")

    def probe_text() -> Rows:
        if not settings.data_file:
            return opening.english_rows(tokenizer)
        part = Part.whole(loading.load(settings, "data_file", tokenizer))
        return scoring_rows(part, probe.LENGTH, probe.LENGTH, "--data_file")

    opening.start_kernels(settings, device, stored.spec.head_size)
    model = opening.open_stored(stored, settings, device, probe_text)
    model.cast(device, hardware.DTYPES[settings.precision]).eval()
    tokens = sampling.sample_tokens(model, prompt, tokenizer.vocab_size, settings)
    stops = chat.turn_stops(tokenizer) if settings.chat else chat.Stops()
    ends = set(model.end_tokens | stops.tokens)
    # A SpikeGPT vocabulary has only the line break to end a document with.
    if (end := tokenizer.end_of_document) is not None and tokenizer.decode([end]) != "\n":
        ends.add(end)
    tokens = itertools.takewhile(lambda token: token not in ends, tokens)
    pieces = sampling.stream_text(tokens, prompt, tokenizer)
    if settings.chat:
        return sampling.answer_only(pieces, stops.texts)
    return itertools.chain([settings.prompt if "prompt" in settings.given else ""], pieces)


def _print(argv: list[str]) -> None:
    settings = flags.parse("generate", argv)
    with redirect_stdout(sys.stderr):
        pieces = generate(settings)
    for piece in pieces:
        if sys.stdout.isatty():
            piece = console.printable(piece)
        print(piece, end="", flush=True)
    print()


def main(argv: Sequence[str] | None = None) -> int:
    return cli.execute(_print, argv)


if __name__ == "__main__":
    sys.exit(main())
