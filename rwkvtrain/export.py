"""Write a model as upstream's .pth file, or as a Hugging Face folder."""

import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from rwkvtrain.base import console, files
from rwkvtrain.base.errors import UserError, first_line
from rwkvtrain.config import cli, flags
from rwkvtrain.config.sections import DENSE
from rwkvtrain.config.settings import Settings

_READING = ("model_type", "spike_embedding")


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
    from rwkvtrain.inference import model_loading
    from rwkvtrain.models.families import family_of
    from rwkvtrain.models.io import opening, writers

    if not torch.cuda.is_available():  # transformers imports DeepSpeed, which would warn of that
        os.environ.setdefault("DS_ACCELERATOR", "cpu")
    stored, writer = opening.read_stored(settings.model), writers.writer_for(target)
    apart = settings.adapter == "apart"
    if apart and not stored.adapter:
        raise UserError(f"{stored.name} has no adapter. Leave out --adapter apart.")
    if apart and stored.adapter and stored.adapter.new_ids:
        raise UserError(
            f"{stored.name} has added tokens, which its base has no rows for. Leave out "
            "--adapter apart, and export it merged."
        )
    settings = settings.with_choices(quant=DENSE)
    rows = model_loading.builtin_probe(stored, settings)
    model = model_loading.open_stored(
        stored, settings, torch.device("cpu"), rows, keep_adapter=apart
    )
    writer.check(model.spec)
    named = vocabulary.load(settings.tokenizer) if settings.tokenizer else None
    contents = writers.Export(
        model=model,
        dtype=hardware.DTYPES[settings.dtype],
        tokenizer=named or stored.tokenizer_as_it_came,
        ctx_len=stored.ctx_len or 1024,
    )

    place = Path(os.path.realpath(target))  # a rename would replace a link, not follow it
    publish = files.publish_folder if writer.is_folder else files.publish_file
    with _failures_explained(target):
        place.parent.mkdir(parents=True, exist_ok=True)
        with publish(place) as draft:
            writer.write(contents, draft)
    what = f"the adapter of {model.spec.reading}" if apart else model.spec.reading
    console.say(f"Wrote {what} in {settings.dtype} to {target}")

    needed = {key: getattr(model.spec, key) for key in _READING if model.spec.spiking}
    if contents.tokenizer and model.spec.vocab_size not in vocabulary.BY_VOCAB_SIZE:
        needed["tokenizer"] = settings.tokenizer or str(stored.paths[0].parent)
    if needed and not writer.is_folder and not apart:
        words = (f"--{name} {console.quoted(value)}" for name, value in needed.items())
        console.say(f"A .pth holds only weights. Load this one with {' '.join(words)}")
    if model.spec.tuned_state and (advice := family_of(model.spec).state_advice):
        console.warn(advice.format(path=str(target)))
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


def _export(argv: list[str]) -> None:
    export(flags.parse("export", argv))


def main(argv: Sequence[str] | None = None) -> int:
    return cli.execute(_export, argv)


if __name__ == "__main__":
    sys.exit(main())
