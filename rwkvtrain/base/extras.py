"""Import a library that only an extra installs."""

import importlib
from types import ModuleType

from rwkvtrain.base.errors import UserError


def require(module: str, extra: str, flag: str) -> ModuleType:
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise UserError(
            f"{flag} needs {error.name}, which is not installed. In rwkvtrain's folder, run: "
            f"pip install --editable '.[{extra}]'"
        ) from None
