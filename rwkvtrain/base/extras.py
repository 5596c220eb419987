"""Import a library that only an extra installs."""

import importlib.metadata
import re
import shlex
import sys
from types import ModuleType

from rwkvtrain.base.errors import UserError


def require(module: str, extra: str, flag: str) -> ModuleType:
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise UserError(
            f"{flag} needs {error.name}, which is not installed. Run: {_install_command(extra)}"
        ) from None


def _install_command(extra: str) -> str:
    """It names the libraries, since an install from a wheel or a URL has no folder to name."""
    try:
        declared = importlib.metadata.requires("rwkvtrain") or []
    except importlib.metadata.PackageNotFoundError:  # a checkout on the path
        return f"pip install --editable '.[{extra}]'"
    wanted = [x.partition(";")[0] for x in declared if re.search(f"extra == .{extra}.$", x)]
    return shlex.join([sys.executable, "-m", "pip", "install", *wanted])
