"""What differs between releases of Python, and checks that a library's has what samerun uses.

A release older than the oldest supported one is refused. A newer one than the newest tested is
tried: it is refused only for a feature that uses a name which it no longer has.
"""

from __future__ import annotations

import contextlib
import importlib
import operator
import os
import pickle
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from samerun._errors import MissingExtraError, import_extra


class UnsupportedReleaseError(MissingExtraError, RuntimeError):
    """A library is installed, but not in a release that can give this feature."""


class Library(NamedTuple):
    package: str
    """The name that pip knows."""
    module: str
    """The module that has its `__version__`."""
    oldest: str
    newest: str
    """The newest release that samerun has been tested on."""

    @property
    def version(self) -> str:
        return str(importlib.import_module(self.module).__version__)

    def is_at_least(self, release: str) -> bool:
        return _release(self.version) >= _release(release)

    def load(self, feature: str, *paths: str) -> Any:
        """Import the library for a feature whose extra has its name, and `check` it."""
        module = import_extra(self.module, self.package, feature)
        self.check(feature, *paths)
        return module

    def check(self, feature: str, *paths: str) -> None:
        """Refuse a release that is too old, or that lacks one of `paths`."""
        if not self.is_at_least(self.oldest):
            raise self.refusal(feature, f"is older than {self.oldest}")
        self.require(feature, *paths)

    def require(self, feature: str, *paths: str) -> None:
        """Refuse a release that lacks one of `paths`, each written as `module:attribute`."""
        missing = [path.replace(":", ".") for path in paths if not _has_path(*path.split(":"))]
        self._refuse_missing(feature, missing)

    def require_of(self, owner: object, feature: str, *names: str) -> None:
        """Refuse a release in which an object or a class lacks one of these attributes."""
        kind = owner if isinstance(owner, type) else type(owner)
        missing = [f"{kind.__name__}.{name}" for name in names if not _has(owner, name)]
        self._refuse_missing(feature, missing)

    def refusal(self, feature: str, problem: str) -> UnsupportedReleaseError:
        """Return the error for a release of which `problem`, such as "lacks x", is true."""
        major, minor = _release(self.newest)
        tested = self.oldest if self.oldest == self.newest else f"{self.oldest} to {self.newest}"
        return UnsupportedReleaseError(
            f"{feature} cannot run on {self.package} {self.version}, which {problem}. This samerun "
            f"is tested on {self.package} {tested}: "
            f"pip install '{self.package}>={self.oldest},<{major}.{minor + 1}'"
        )

    def _refuse_missing(self, feature: str, missing: list[str]) -> None:
        if missing:
            raise self.refusal(feature, f"lacks {', '.join(missing)}")


# The lower bounds in pyproject.toml are these, and a test compares them.
TORCH = Library("torch", "torch", oldest="2.8", newest="2.14")
ACCELERATE = Library("accelerate", "accelerate", oldest="1.16", newest="1.16")
DEEPSPEED = Library("deepspeed", "deepspeed", oldest="0.19", newest="0.20")
JAX = Library("jax", "jax", oldest="0.10", newest="0.10")
KERAS = Library("keras", "keras", oldest="3.16", newest="3.16")
LIGHTNING = Library("lightning", "lightning.pytorch", oldest="2.6", newest="2.6")
PYTORCH_LIGHTNING = LIGHTNING._replace(package="pytorch-lightning", module="pytorch_lightning")
RAY = Library("ray", "ray", oldest="2.60", newest="2.61")
TENSORFLOW = Library("tensorflow", "tensorflow", oldest="2.21", newest="2.22")
TRANSFORMERS = Library("transformers", "transformers", oldest="5.27", newest="5.27")


@contextlib.contextmanager
def replaced(owner: object, name: str, value: object) -> Iterator[None]:
    """Give one object another attribute or method during the block. Its class stays as it is."""
    own = vars(owner)
    earlier = {name: own[name]} if name in own else {}
    own[name] = value
    try:
        yield
    finally:
        del own[name]
        own.update(earlier)


class PortableUnpickler(pickle.Unpickler):
    """Also loads the paths that Python 3.13 pickles under a module that earlier ones lack."""

    def find_class(self, module: str, name: str) -> Any:
        return super().find_class("pathlib" if module == "pathlib._local" else module, name)


def exists(path: os.PathLike[str]) -> bool:
    """As `Path.exists` up to Python 3.13. Later ones also say no when the file system fails."""
    try:
        os.stat(path)
    except (FileNotFoundError, NotADirectoryError):
        return False
    return True


def _release(version: str) -> tuple[int, ...]:
    """Return the major and minor numbers. A nightly or vendor's build counts as its release.

    >>> _release("2.8.0a0+5228986c39.nv25.05"), _release("2.10")
    ((2, 8), (2, 10))
    """
    return tuple(map(int, re.findall(r"\d+", version)[:2]))


def _has_path(module: str, name: str) -> bool:
    try:
        return _has(importlib.import_module(module), name)
    except ModuleNotFoundError:
        return False


def _has(owner: object, name: str) -> bool:
    try:
        operator.attrgetter(name)(owner)
    except AttributeError:
        return False
    return True
