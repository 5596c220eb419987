"""The same command goes on with its run, however early that was stopped or killed."""

import dataclasses
from pathlib import Path

from rwkvtrain.base import console, files
from rwkvtrain.config import recipe_file
from rwkvtrain.config.flag_table import FLAGS, LATEST
from rwkvtrain.config.flags import Arguments
from rwkvtrain.config.recipe_file import RawValue
from rwkvtrain.training.run_folder import RunFolder

_NO_PART_OF_A_COMMAND = {"proj_dir", "time_limit"}


def fingerprint(arguments: Arguments) -> str:
    """The same for commands that ask for the same run, however they are spelled."""
    settings = arguments.settings
    names = (settings.explicit & FLAGS.keys()) - _NO_PART_OF_A_COMMAND
    asked = {name: getattr(settings, name) for name in names}
    if settings.resume in (None, LATEST):
        asked.pop("resume", None)
    return files.digest(asked)


def continued(arguments: Arguments, folder: RunFolder) -> Arguments:
    """With a bare --resume, if this command has begun the folder's run, or names it unsaved."""
    settings = arguments.settings
    source = settings.resume not in (None, LATEST) and RunFolder.holding(
        Path(settings.resume or "").expanduser()
    )
    is_fork = bool(source and source.path.resolve() != folder.path.resolve())
    is_repeated = fingerprint(arguments) in folder.commands()
    arguments = dataclasses.replace(arguments, is_repeated=is_repeated)
    resuming = {"resume": RawValue(["true"], "--resume")}
    resuming["proj_dir"] = RawValue([str(folder.path)], "--proj_dir")
    if (
        is_repeated
        and folder.steps()
        and (is_fork or not (settings.resume or folder.final.exists()))
    ):
        console.say(f"This command began the run in {folder.path}, and goes on with it")
        return dataclasses.replace(arguments, layers=(*arguments.layers, resuming))
    if folder.is_unsaved and not is_fork and (settings.resume or is_repeated):
        console.say(f"The run in {folder.path} had not saved yet, and starts again")
        recorded = {} if settings.data_file else recipe_file.read(folder.config)
        return dataclasses.replace(arguments, layers=(recorded, *arguments.layers, resuming))
    return arguments
