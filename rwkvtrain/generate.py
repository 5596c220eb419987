"""Continue a prompt."""

import itertools
import re
import sys
from collections.abc import Iterator, Sequence
from contextlib import redirect_stdout

from rwkvtrain import command, console, flags
from rwkvtrain.config import Settings
from rwkvtrain.errors import UserError

# A terminal would obey these instead of showing them.
_CONTROL = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def generate(settings: Settings) -> Iterator[str]:
    """Load the model now; the text comes as it is drawn."""
    from rwkvtrain import hardware
    from rwkvtrain.data import chat, loading
    from rwkvtrain.data.rows import Part, Rows, scoring_rows
    from rwkvtrain.models import opening, probe, sampling

    settings, device, stored = opening.for_inference(settings)
    tokenizer = loading.choose_tokenizer(settings, opening.vocabulary_of(stored))
    text = chat.ask(settings.prompt, tokenizer) if settings.chat else settings.prompt or "\n"
    if not (prompt := tokenizer.encode(text).tolist()):
        raise UserError("The tokenizer makes no token of this prompt. Pass a longer --prompt.")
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
    # A SpikeGPT vocabulary has only the line break to end a document with.
    if (end := tokenizer.end_of_document) is not None and tokenizer.decode([end]) != "\n":
        tokens = itertools.takewhile(lambda token: token != end, tokens)
    shown = "" if settings.chat or "prompt" not in settings.given else settings.prompt
    return itertools.chain([shown], sampling.stream_text(tokens, prompt, tokenizer))


def _print(argv: list[str]) -> None:
    settings = flags.parse("generate", argv)
    with redirect_stdout(sys.stderr):
        pieces = generate(settings)
    for piece in pieces:
        if sys.stdout.isatty():
            piece = _CONTROL.sub(lambda match: ascii(match[0])[1:-1], piece)
        print(piece, end="", flush=True)
    print()


def main(argv: Sequence[str] | None = None) -> int:
    return command.execute(_print, argv)


if __name__ == "__main__":
    sys.exit(main())
