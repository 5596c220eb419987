"""Write a model as upstream's .pth file, or as a Hugging Face folder."""

import os
import shlex
import sys
from collections.abc import Sequence
from pathlib import Path

from rwkvtrain import command, console, files, flags
from rwkvtrain.config import Settings
from rwkvtrain.errors import UserError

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

    from rwkvtrain import hardware
    from rwkvtrain.data import vocabulary
    from rwkvtrain.models import exporting, opening

    if not torch.cuda.is_available():  # transformers imports DeepSpeed, which would warn of that
        os.environ.setdefault("DS_ACCELERATOR", "cpu")
    stored, as_pth = opening.read_stored(settings), target.suffix.lower() == ".pth"
    if (apart := settings.adapter == "apart") and not stored.adapter:
        raise UserError(f"{stored.name} has no adapter. Leave out --adapter apart.")
    rows = opening.builtin_probe(stored, settings)
    model = opening.open_stored(stored, settings, torch.device("cpu"), rows, keep_adapter=apart)
    exporting.check_possible(model.spec, as_pth)
    dtype = hardware.DTYPES[settings.dtype]
    tokenizer = vocabulary.load(settings.tokenizer) if settings.tokenizer else stored.tokenizer
    if as_pth:
        target.parent.mkdir(parents=True, exist_ok=True)
        with files.publish_file(target) as draft:
            exporting.write_pth(model, dtype, draft)
    else:
        with files.publish_folder(target) as draft:
            exporting.write_folder(model, dtype, tokenizer, stored.ctx_len or 1024, draft)
    console.say(
        f"Wrote {'the adapter of ' * apart}{model.spec.reading} in {settings.dtype} to {target}"
    )
    needed = {key: getattr(model.spec, key) for key in _READING if model.spec.spiking}
    if tokenizer and model.spec.vocab_size not in vocabulary.BY_VOCAB_SIZE:
        needed["tokenizer"] = settings.tokenizer or str(stored.paths[0].parent)
    if as_pth and needed and not apart:
        words = (f"--{name} {shlex.quote(str(value))}" for name, value in needed.items())
        console.say(f"A .pth holds only weights. Load this one with {' '.join(words)}")
    return target


def main(argv: Sequence[str] | None = None) -> int:
    return command.execute(lambda words: int(not export(flags.parse("export", words))), argv)


if __name__ == "__main__":
    sys.exit(main())
