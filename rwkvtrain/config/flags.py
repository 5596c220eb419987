"""From a command line, with its recipe, to Settings."""

import argparse
import dataclasses
import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NoReturn

from rwkvtrain.base import files
from rwkvtrain.base.errors import UserError
from rwkvtrain.base.run_record import CONFIG, MODEL, RunRecord
from rwkvtrain.config import foreign_flags, keyword_values, recipe_file, user_code
from rwkvtrain.config.commands import COMMANDS
from rwkvtrain.config.flag_table import FLAGS, LATEST
from rwkvtrain.config.learning_rates import default_lr_final
from rwkvtrain.config.objectives import OWN_FLAGS, SAMPLING_FLAGS
from rwkvtrain.config.recipe_file import RawFlags, RawValue
from rwkvtrain.config.settings import ALTERNATIVES, Settings

CONFIG_HELP = "A bundled recipe, or your own YAML file. Flags win over it."
_SCORED_SOURCES = {"data_file", "valid_file", "test_file", "valid_fraction"}
_USING_A_MODEL = ("evaluate", "export", "generate", "chat")
_FOR_TRAINING_ONLY = {"max_new_tokens", "seed", *SAMPLING_FLAGS}  # of its answers and its order
_RECORDED_BY_A_MODEL = {"model_type", "spike_embedding", "tokenizer", "vocab_size", "base_model"}
_RECORDED_BY_A_MODEL |= {"n_layer", "n_embd", "head_size"}
_TWO_DASHES = "\0--"  # argparse drops a value of `--`, even after an equals sign


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        if "expected" in message:
            message += ". Write a value that starts with a dash as --flag=VALUE"
        raise UserError(f"{message.removeprefix('argument ')}. See `{self.prog} --help`.")


@dataclass(frozen=True)
class Arguments:
    """What a command was given, as text: its recipe, its flags and its keywords, in that order."""

    command: str
    layers: tuple[RawFlags, ...]  # an empty value resets that setting to its default
    names: tuple[str, ...] = ()
    is_repeated: bool = False  # whether the very same has worked on its run before

    @functools.cached_property
    def settings(self) -> Settings:
        return self.over({})

    def over(self, base: RawFlags) -> Settings:
        """Each layer wins over those before it, and all of them over `base`."""
        merged: RawFlags = {}
        for layer in (base, *self.layers):
            chosen = {name: value for name, value in layer.items() if value.words}
            _refuse_two_alternatives(chosen)
            displaced = {*layer, *self._displaced_by(chosen), *_outdated_by(chosen, merged)}
            merged = {name: merged[name] for name in merged if name not in displaced} | chosen
        accepted = COMMANDS[self.command].flags
        values = {name: convert(name, *merged[name]) for name in merged if name in accepted}
        # The word itself means the newest checkpoint, unless it can only be meant as a folder.
        spelled_out = "resume" in values and merged["resume"].words == [LATEST]
        if spelled_out and "proj_dir" not in values and Path(LATEST).is_dir():
            values["resume"] = f"./{LATEST}"
        return Settings().with_flags(**values, names=self.names)

    def _displaced_by(self, layer: RawFlags) -> set[str]:
        displaced = {name for group in ALTERNATIVES if set(group) & set(layer) for name in group}
        # What a flag names for scoring displaces all the sources in a run's config.yaml.
        if self.command == "evaluate" and _SCORED_SOURCES & set(layer):
            displaced |= {*_SCORED_SOURCES, "data_weights"}
        return displaced


def read(
    command: str, argv: Sequence[str] = (), keywords: Mapping[str, object] | None = None
) -> Arguments:
    """Keywords win over flags, and flags over the recipe wherever they stand."""
    as_words, switched_off = keyword_values.as_flags(keywords or {})
    raw_flags, passed = (_read_flags(command, words) for words in (argv, as_words))
    passed |= {name: RawValue([], f"{name}=") for name in switched_off}
    named = [layer.pop("config").words[0] for layer in (raw_flags, passed) if "config" in layer]
    names = raw_flags.pop("names").words if "names" in raw_flags else []
    recipe = _read_recipe(command, named[-1], raw_flags | passed) if named else {}
    arguments = Arguments(command, (recipe, raw_flags, passed), tuple(names))
    _ = arguments.settings  # so that a wrong value is refused here
    return arguments


def parse(
    command: str, argv: Sequence[str] = (), keywords: Mapping[str, object] | None = None
) -> Settings:
    return read(command, argv, keywords).settings


def _read_recipe(command: str, name: str, given: RawFlags) -> RawFlags:
    path = recipe_file.find(name)
    recipe = recipe_file.read(path)
    if not _is_of_a_run(path):
        return recipe
    for flag in user_code.FLAGS:
        if flag in recipe and flag in COMMANDS[command].flags and flag not in given:
            user_code.refuse_unnamed(flag, recipe[flag].words, path)
    if command not in _USING_A_MODEL:
        return recipe
    # To those who use a model, a run's config.yaml stands for what the run made, not for its base.
    unwanted = {*_FOR_TRAINING_ONLY, "isolate_documents"}
    if command != "evaluate":
        unwanted.add("batch_size")
    elif recipe.keys() & user_code.FLAGS:  # its score is of answers of that length
        unwanted.remove("max_new_tokens")
    if "load_model" not in given:
        unwanted |= _RECORDED_BY_A_MODEL
        recipe["load_model"] = RawValue([_model_of_run(path, recipe)], str(path))
    return {key: value for key, value in recipe.items() if key not in unwanted}


def _is_of_a_run(config: Path) -> bool:
    return files.read_small_text(config).startswith(recipe_file.HEADER)


def _model_of_run(config: Path, recipe: RawFlags) -> str:
    """The run or the checkpoint that holds this file. A copy elsewhere still names its run."""
    folder = config.parent
    holds_a_model = (folder / MODEL).is_file() or (RunRecord(folder).final / MODEL).is_file()
    if config.name == CONFIG and (holds_a_model or RunRecord(folder).steps()):
        return str(folder)
    if "proj_dir" in recipe and Path(recipe["proj_dir"].words[0]).is_dir():
        return recipe["proj_dir"].words[0]
    raise UserError(f"{config} describes a run whose model is not beside it. Pass --load_model.")


def _outdated_by(layer: RawFlags, earlier: RawFlags) -> set[str]:
    """A run's config.yaml also holds settings that only followed from others."""
    names = {"spike_embedding"} if "model_type" in layer else set()
    if "load_model" in layer:
        names |= {"n_layer", "n_embd", "head_size", "vocab_size", "spike_embedding"}
    if (
        "objective" in layer
        and "objective" in earlier
        and layer["objective"].words != earlier["objective"].words
    ):
        names |= {*OWN_FLAGS, *SAMPLING_FLAGS, "logit_penalty", "teacher_model"}
        names |= {"lr_init", "lr_final", "dropout"}  # no objective's suit another
    if "lr_init" in layer and {"lr_init", "lr_final"} <= {*earlier}:
        first, last = (convert(name, *earlier[name]) for name in ("lr_init", "lr_final"))
        names |= {"lr_final"} if last == default_lr_final(first) else set()
    return names


def _read_flags(command: str, argv: Sequence[str]) -> RawFlags:
    if not argv:  # building a parser takes milliseconds
        return {}
    parser = _parser(command)
    namespace, unknown = parser.parse_known_args([_for_argparse(word) for word in argv])
    if COMMANDS[command].names:
        namespace.names = [word for word in unknown if not word.startswith("-")]
        unknown = [word for word in unknown if word.startswith("-")]
    if unknown:
        parser.error(_explain_unknown(command, unknown[0]))
    raw_flags: RawFlags = {}
    for name, found in vars(namespace).items():
        words = found if isinstance(found, list) else [found]
        words = ["--" if word == _TWO_DASHES else word for word in words]
        raw_flags[name] = RawValue(words, f"--{name}")
    return raw_flags


def convert(name: str, words: list[str], where: str) -> Any:
    flag = FLAGS[name]
    if len(words) > 1 and not flag.many:
        raise UserError(f"{where} takes one value, not a list.")
    if name == "resume" and words[0].lower() in ("true", "false"):  # as a recipe would say it
        return LATEST if words[0].lower() == "true" else None
    values = []
    for word in words:
        try:
            values.append(flag.parse(word))
        except ValueError as wanted:
            raise UserError(f"{where} needs {wanted}, not {word!r}.") from None
    return tuple(values) if flag.many else values[0]


def _parser(command: str) -> _Parser:
    names = COMMANDS[command].names
    parser = _Parser(
        prog=f"rwkvtrain {command}",
        usage=f"%(prog)s {names}... [flags]" if names else "%(prog)s [flags]",
        description=COMMANDS[command].summary
        + ("" if names else " --ctx-len works like --ctx_len."),
        argument_default=argparse.SUPPRESS,
        allow_abbrev=False,
    )
    if not names:
        parser.add_argument("--config", metavar="NAME|FILE", help=CONFIG_HELP)
    groups = {name: parser.add_argument_group(name) for name in COMMANDS[command].groups}
    defaults = dataclasses.asdict(Settings())
    for name, flag in COMMANDS[command].flags.items():
        options: dict[str, Any] = {"metavar": flag.metavar, "help": flag.help, "dest": name}
        if defaults[name] and name != "prompt":
            options["help"] += f" [{defaults[name]}]"
        if flag.many:
            options |= {"nargs": "+", "action": "extend"}
        elif flag.bare:
            options |= {"nargs": "?", "const": flag.bare}
        groups[flag.group].add_argument(*(f"--{word}" for word in (name, *flag.aliases)), **options)
    return parser


def _for_argparse(word: str) -> str:
    flag, equals, value = word.partition("=")
    name = flag[2:].replace("-", "_")
    if not word.startswith("--") or name not in recipe_file.SPELLINGS:
        return word
    return f"--{name}{equals}{_TWO_DASHES if value == '--' else value}"


def _explain_unknown(command: str, word: str) -> str:
    if not word.startswith("-"):
        return f"{word!r} belongs to no flag. Put quotes around a value with spaces"
    flag = word.partition("=")[0]
    name = flag.lstrip("-").replace("-", "_")
    if name in FLAGS and name not in COMMANDS[command].flags:
        return f"{flag} does not apply to {command}"
    known = [*COMMANDS[command].flags, "config"]
    hint = foreign_flags.hint_for(name, known, "--")
    return f"unknown flag {flag}" + (f" ({hint.strip()})" if hint else "")


def _refuse_two_alternatives(layer: RawFlags) -> None:
    for group in ALTERNATIVES:
        places = [layer[name][1] for name in group if name in layer]
        if len(places) > 1:
            raise UserError(f"{places[0]} and {places[1]} are alternatives. Keep one.")
