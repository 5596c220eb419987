"""Continue a prompt."""

import itertools
import sys
from collections.abc import Iterator, Sequence
from contextlib import redirect_stdout

from rwkvtrain.config import cli, flags
from rwkvtrain.config.settings import Settings


def generate(settings: Settings) -> Iterator[str]:
    """Load the model now; the text comes as it is drawn."""
    from rwkvtrain.inference import model_loading, piped, text_generator

    model = model_loading.load_for_sampling(settings)
    prompt = settings.prompt if "prompt" in settings.given else piped.prompt(settings.encoding)
    if text_generator.is_chat(settings):
        return text_generator.reply(model, prompt or settings.prompt, settings)
    return itertools.chain([prompt], text_generator.reply(model, prompt, settings))


def _print(argv: list[str]) -> None:
    settings = flags.parse("generate", argv)
    with redirect_stdout(sys.stderr):
        pieces = generate(settings)
    for piece in pieces:
        cli.stream(piece)
    print()


def main(argv: Sequence[str] | None = None) -> int:
    return cli.execute(_print, argv)


if __name__ == "__main__":
    sys.exit(main())
