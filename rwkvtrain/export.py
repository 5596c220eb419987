"""Write a model as a .pth, .safetensors or .gguf file, or as a folder for the Hub."""

import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rwkvtrain.base import console, files
from rwkvtrain.base.errors import UserError, first_line
from rwkvtrain.config import cli, flags
from rwkvtrain.config.sections import DENSE
from rwkvtrain.config.settings import Settings

if TYPE_CHECKING:
    from rwkvtrain.models.io.contents import Export
    from rwkvtrain.models.io.stored import StoredModel

_READING = ("model_type", "spike_embedding")


def run(argv: Sequence[object] = (), /, **settings: object) -> dict[str, Any]:
    """Export with the command's flags, as a list, as keywords or both; keywords win.

    The result is what --json prints: `output`, `format`, `model_type`, `dtype`, `adapter`, `files`
    and `bytes`. A mistake in the settings or files raises ValueError.
    """
    return _write(flags.parse("export", cli.words_of(argv), keywords=settings))


def export(settings: Settings) -> Path:
    return Path(_write(settings)["output"])


def _target_of(settings: Settings) -> Path:
    kinds = "a .pth, .safetensors or .gguf file, or a folder"
    if not settings.output:
        raise UserError(f"Pass --output with {kinds}.")
    target = Path(settings.output).expanduser().absolute()
    if target.exists() and (target.is_file() or any(target.iterdir())):
        raise UserError(f"{target} exists already. Delete it, or choose another --output.")
    if target.suffix.lower() in (".pt", ".bin"):
        raise UserError(f"--output is {kinds}; {target.suffix} is not written.")
    if settings.dtype == "q8_0" and target.suffix.lower() != ".gguf":
        raise UserError("--dtype q8_0 is for a .gguf file. Choose fp32, fp16 or bf16.")
    return target


def _write(settings: Settings) -> dict[str, Any]:
    target = _target_of(settings)

    import torch

    from rwkvtrain.models.io import model_card, opening, writers

    if not torch.cuda.is_available():  # transformers imports DeepSpeed, which would warn of that
        os.environ.setdefault("DS_ACCELERATOR", "cpu")
    stored, writer = opening.read_stored(settings.model), writers.writer_for(target)
    contents = _contents_of(stored, settings)
    writer.check(contents)
    place = Path(os.path.realpath(target))  # a rename would replace a link, not follow it
    publish = files.publish_folder if writer.is_folder else files.publish_file
    with _failures_explained(target):
        place.parent.mkdir(parents=True, exist_ok=True)
        with publish(place) as draft:
            writer.write(contents, draft)
            if writer.is_folder:
                model_card.write(stored, contents, draft)

    spec, kind = contents.model.spec, opening.kind_of(contents.model)
    what = f"the adapter of {kind}" if contents.model.adapter else kind
    console.say(f"Wrote {what} in {settings.dtype} to {target}")
    _advise(stored, contents, settings, writer.name, target)
    written = sorted(filter(Path.is_file, target.rglob("*"))) if writer.is_folder else [target]
    return {
        "output": str(target),
        "format": writer.name,
        "model_type": spec.model_type,
        "dtype": settings.dtype,
        "adapter": settings.adapter if stored.adapter else None,
        "files": [str(path) for path in written],
        "bytes": sum(path.stat().st_size for path in written),
    }


def _contents_of(stored: "StoredModel", settings: Settings) -> "Export":
    import torch

    from rwkvtrain.base import hardware
    from rwkvtrain.data.tokenization import vocabulary
    from rwkvtrain.inference import model_loading
    from rwkvtrain.models.io.contents import Export

    apart, q8_0 = settings.adapter == "apart", settings.dtype == "q8_0"
    if apart and not stored.adapter:
        raise UserError(f"{stored.name} has no adapter. Leave out --adapter apart.")
    if apart and stored.adapter and stored.adapter.new_ids:
        raise UserError(
            f"{stored.name} has added tokens, which its base has no rows for. Leave out "
            "--adapter apart, and export it merged."
        )
    rows, dense = model_loading.builtin_probe(stored, settings), settings.with_choices(quant=DENSE)
    model = model_loading.open_stored(stored, dense, torch.device("cpu"), rows, keep_adapter=apart)
    named = vocabulary.load(settings.tokenizer) if settings.tokenizer else None
    return Export(
        model=model,
        dtype=hardware.DTYPES["fp16" if q8_0 else settings.dtype],
        tokenizer=named or stored.tokenizer_as_it_came,
        ctx_len=stored.ctx_len or 1024,
        reading=stored.reading,
        q8_0=q8_0,
    )


def _advise(
    stored: "StoredModel", contents: "Export", settings: Settings, kind: str, target: Path
) -> None:
    from rwkvtrain.data.tokenization import vocabulary
    from rwkvtrain.models.families import family_of

    spec, adapter = contents.model.spec, contents.model.adapter
    if kind == "folder" and adapter and Path(adapter.base).is_absolute():
        console.warn(
            f"adapter_config.json names the base by its path here, {adapter.base}. Before you "
            "share the folder, put the base's Hub id there."
        )
    if kind != "pth":
        return
    needed = {key: getattr(spec, key) for key in _READING if spec.spiking}
    if contents.tokenizer and spec.vocab_size not in vocabulary.BY_VOCAB_SIZE:
        needed["tokenizer"] = settings.tokenizer or str(stored.tokenizer_folder)
    if needed and not adapter:
        words = (f"--{name} {console.quoted(value)}" for name, value in needed.items())
        console.say(f"A .pth holds only weights. Load this one with {' '.join(words)}")
    if spec.tuned_state and (advice := family_of(spec).state_advice):
        console.warn(advice.format(path=str(target)))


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
    settings = flags.parse("export", argv)
    if settings.json:
        cli.report("export", argv, _write, str)
    else:  # its messages stay on stdout
        _write(settings)


def main(argv: Sequence[str] | None = None) -> int:
    return cli.execute(_export, argv)


if __name__ == "__main__":
    sys.exit(main())
