"""The copy of Lightning that is in use: `lightning.pytorch` or `pytorch_lightning`."""

from __future__ import annotations

import contextlib
import importlib
import sys
from typing import Any

from samerun._compat import LIGHTNING, PYTORCH_LIGHTNING
from samerun._errors import import_extra

FEATURE = "samerun.lightning"


def _import() -> Any:
    """Prefer the copy that the script has imported. The two copies' classes do not mix."""
    names = "lightning.pytorch", "pytorch_lightning"
    for name in sorted(names, key=lambda name: name not in sys.modules):
        with contextlib.suppress(ModuleNotFoundError):
            return importlib.import_module(name)
    return import_extra(names[0], "lightning", FEATURE)


pl = _import()
library = LIGHTNING if pl.__name__ == LIGHTNING.module else PYTORCH_LIGHTNING
library.check(FEATURE)
is_overridden = importlib.import_module(f"{pl.__name__}.utilities.model_helpers").is_overridden
