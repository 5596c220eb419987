"""Continue a prompt."""

import itertools
import sys
from collections.abc import Iterator, Sequence
from contextlib import redirect_stdout

from rwkvtrain.base import console
from rwkvtrain.config import cli, flags
from rwkvtrain.config.settings import Settings


def generate(settings: Settings) -> Iterator[str]:
    """Load the model now; the text comes as it is drawn."""
    from rwkvtrain.base import hardware
    from rwkvtrain.data import loading
    from rwkvtrain.data.parts import Part
    from rwkvtrain.data.rows import Rows, scoring_rows
    from rwkvtrain.inference import generation, model_loading
    from rwkvtrain.models.io import opening, probe

    settings, device, stored = model_loading.for_inference(settings)
    tokenizer = model_loading.tokenizer_of(stored, settings)
    prompt = generation.prompt_tokens(settings, tokenizer, stored.spec.vocab_size)

    def probe_text() -> Rows:
        if not settings.data_file:
            return opening.english_rows(tokenizer)
        part = Part.whole(loading.load(settings.data, "data_file", tokenizer))
        return scoring_rows(part, probe.LENGTH, probe.LENGTH, "--data_file")

    model_loading.start_kernels(settings, device, stored.spec.head_size)
    model = model_loading.open_stored(stored, settings, device, probe_text)
    model.cast(device, hardware.DTYPES[settings.precision]).eval()
    shown = settings.prompt if "prompt" in settings.given and not settings.chat else ""
    return itertools.chain([shown], generation.continuation(model, tokenizer, prompt, settings))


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
