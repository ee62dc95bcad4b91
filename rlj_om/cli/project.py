"""The user's models, and the server that holds their rows."""

import importlib
import os
import sys
import traceback
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from types import ModuleType
from typing import Any

import click

import rlj_om
from rlj_om.cli.failures import Failure


@dataclass
class UserProject:
    """The models and the server that the command's global options name."""

    module: str
    url: str | None
    tenant: str | None = None
    without_tenants: bool = False

    @cached_property
    def classes(self) -> list[Any]:
        """The models and their bases, in the module and the submodules that it imports. Asking also connects."""
        name = _import_models_module(self.module).__name__
        modules = [module for key, module in list(sys.modules.items()) if f"{key}.".startswith(f"{name}.")]
        classes = [item for module in modules for item in vars(module).values() if isinstance(item, type)]
        tables = set(rlj_om.all_models(bases=True))
        found = [cls for cls in dict.fromkeys(classes) if cls in tables]
        if set(found).isdisjoint(rlj_om.all_models()):
            raise click.UsageError(f"{name} has no models. Declare them as `class Client(rlj_om.JsonModel)`.")
        self.connect()  # after the import, to override any connect() there
        return found

    @cached_property
    def models(self) -> list[Any]:
        """The models without their bases. Finding them asks nothing of the server."""
        classes, plain = self.classes, set(rlj_om.all_models())
        return [cls for cls in classes if cls in plain]

    def connect(self) -> None:
        """Apply --url, --tenant and --without-tenants until the command ends."""
        context = click.get_current_context()
        if self.url:
            context.with_resource(rlj_om.connected(self.url))
        if self.without_tenants:
            context.with_resource(rlj_om.without_tenants())
        if self.tenant is not None:
            try:
                context.with_resource(rlj_om.using(prefix=self.tenant))
            except rlj_om.QueryError as error:
                raise click.UsageError(f"--tenant: {error}") from None

    def model(self, name: str, any_base: bool = False) -> Any:
        """Find a model by name. A base class counts if it has a table, or with `any_base`."""
        found = [model for model in self.classes if model.__name__.casefold() == name.casefold()]
        found = [model for model in found if model.__name__ == name] or found
        if plain := [model for model in found if model in self.models]:
            found = plain
        elif found and not any_base:
            found = [model for model in rlj_om.stored_models(*self.classes) if model in found]
        if len(found) != 1:
            names = ", ".join(sorted(model.__name__ for model in self.models))
            problem = "several models" if found else "no model"
            raise click.UsageError(f"{self.module} has {problem} named {name}. Its models are {names}.")
        return found[0]

    def models_named_or_all(self, names: tuple[str, ...]) -> list[Any]:
        """Return the models with these names or, with no names, all the project's tables."""
        return list(map(self.model, names)) or rlj_om.stored_models(*self.classes)


def _import_models_module(given: str) -> ModuleType:
    """Import the module that --models gives as a name or a file, and explain any failure."""
    # The module's name is in its tables' keys, so shop/models.py must be imported as shop.models.
    path = Path(os.path.relpath(given.removesuffix(".py") or "."))
    if ".." in path.parts or not path.parts or given.startswith(".") != given.startswith("./"):
        raise click.UsageError(
            f"--models takes a module's name, as in shop.models, or a file below here; not {given!r}."
        )
    name = ".".join(path.parts).removesuffix(".__init__")
    if os.getcwd() not in sys.path:
        sys.path.insert(0, os.getcwd())
    try:
        return importlib.import_module(name)
    except Exception as error:
        if isinstance(error, ModuleNotFoundError) and f"{name}.".startswith(f"{error.name}."):
            raise click.UsageError(
                f"There is no module {name} in this folder, or installed. Name the one with your models, as in "
                "`rlj --models shop.models ...`, or set RLJ_MODELS."
            ) from None
        frames = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.name == "<module>"]
        place = f" ({frames[-1].filename}, line {frames[-1].lineno})" if frames else ""
        raise Failure(f"Importing {name} failed{place}: {type(error).__name__}: {error}") from None
