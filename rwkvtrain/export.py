"""Write a model as upstream's .pth file, or as a Hugging Face folder."""

import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from rwkvtrain.base import console, files
from rwkvtrain.base.errors import UserError, first_line
from rwkvtrain.config import cli, flags
from rwkvtrain.config.settings import Settings

_READING = ("model_type", "spike_embedding")
_STATE_ADVICE = """The `rwkv` package ignores an RWKV-7's tuned state unless you pass it in:
    weights, state = torch.load({path!r}), model.generate_zero_state()
    for block in range(model.n_layer):
        state[3 * block + 1].copy_(weights[f"blocks.{{block}}.att.time_state"])
    logits, state = model.forward(tokens, state)"""


def export(settings: Settings) -> Path:
    if not settings.output:
        raise UserError("Pass --output with a .pth file or a folder to write.")
    target = Path(settings.output).expanduser().absolute()
    if target.exists() and (target.is_file() or any(target.iterdir())):
        raise UserError(f"{target} exists already. Delete it, or choose another --output.")
    if target.suffix.lower() in (".safetensors", ".pt", ".bin", ".gguf"):
        raise UserError(f"--output is a .pth file or a folder; {target.suffix} is not written.")

    import torch

    from rwkvtrain.base import hardware
    from rwkvtrain.data.tokenization import vocabulary
    from rwkvtrain.models.io import opening, writers
    from rwkvtrain.models.spec import RWKV7

    if not torch.cuda.is_available():  # transformers imports DeepSpeed, which would warn of that
        os.environ.setdefault("DS_ACCELERATOR", "cpu")
    stored, as_pth = opening.read_stored(settings), target.suffix.lower() == ".pth"
    if (apart := settings.adapter == "apart") and not stored.adapter:
        raise UserError(f"{stored.name} has no adapter. Leave out --adapter apart.")
    rows = opening.builtin_probe(stored, settings)
    model = opening.open_stored(stored, settings, torch.device("cpu"), rows, keep_adapter=apart)
    writers.check_possible(model.spec, as_pth)
    dtype = hardware.DTYPES[settings.dtype]
    tokenizer = (
        vocabulary.load(settings.tokenizer) if settings.tokenizer else stored.tokenizer_as_it_came
    )
    place = Path(os.path.realpath(target))  # a rename would replace a link, not follow it
    with _failures_explained(target):
        place.parent.mkdir(parents=True, exist_ok=True)
        if as_pth:
            with files.publish_file(place) as draft:
                writers.write_pth(model, dtype, draft)
        else:
            with files.publish_folder(place) as draft:
                writers.write_folder(model, dtype, tokenizer, stored.ctx_len or 1024, draft)
    console.say(
        f"Wrote {'the adapter of ' * apart}{model.spec.reading} in {settings.dtype} to {target}"
    )
    needed = {key: getattr(model.spec, key) for key in _READING if model.spec.spiking}
    if tokenizer and model.spec.vocab_size not in vocabulary.BY_VOCAB_SIZE:
        needed["tokenizer"] = settings.tokenizer or str(stored.paths[0].parent)
    if as_pth and needed and not apart:
        words = (f"--{name} {console.quoted(value)}" for name, value in needed.items())
        console.say(f"A .pth holds only weights. Load this one with {' '.join(words)}")
    if model.spec.family == RWKV7 and model.spec.tuned_state:
        console.warn(_STATE_ADVICE.format(path=str(target)))
    return target


@contextmanager
def _failures_explained(target: Path) -> Iterator[None]:
    from safetensors import SafetensorError

    try:
        yield
    except (OSError, SafetensorError, RuntimeError) as error:
        # torch reports a failed write as a RuntimeError of its own, raised while it cleans up.
        cause = error.__context__ if isinstance(error.__context__, OSError) else error
        if isinstance(cause, RuntimeError) and "inline_container" not in str(cause):
            raise
        reason = getattr(cause, "strerror", None) or first_line(cause).rpartition("error: ")[2]
        raise UserError(
            f"Cannot write {target}: {reason}. Nothing was left there. Make room, or choose "
            "another --output."
        ) from None


def main(argv: Sequence[str] | None = None) -> int:
    return cli.execute(lambda words: int(not export(flags.parse("export", words))), argv)


if __name__ == "__main__":
    sys.exit(main())
