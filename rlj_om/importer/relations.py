"""Designs and names the relations that the models' foreign keys allow."""

import re
from collections import Counter
from dataclasses import dataclass
from itertools import permutations

from rlj_om.importer.design import ForeignKeyDesign, ModelDesign
from rlj_om.importer.names import plural, snake

Options = dict[str, str | tuple[str, ...]]  # of `relation()`


@dataclass
class RelationDesign:
    """A `relation()` that will be written in a model."""

    name: str
    annotation: str
    options: Options


def relations_of(models: list[ModelDesign]) -> dict[ModelDesign, list[RelationDesign]]:
    """Return each model's relations: to its parents, to its children, and through link tables."""
    relations: dict[ModelDesign, list[RelationDesign]] = {model: [] for model in models}
    foreign_keys = [(child, key) for child in models for key in child.foreign_keys]
    keys_between = Counter(frozenset((child, key.parent)) for child, key in foreign_keys)

    def options_for(child: ModelDesign, key: ForeignKeyDesign) -> Options:
        is_ambiguous = child is key.parent or keys_between[frozenset((child, key.parent))] > 1
        return _via(key) if is_ambiguous else {}

    for child, key in foreign_keys:  # these first, to have the best names
        relations[child].append(_to_parent(child, key, options_for(child, key)))
    for child, key in foreign_keys:
        relations[key.parent].append(_to_children(child, key, options_for(child, key)))
    for link in models:  # many-to-many, once from each end
        for near, far in permutations(_link_table_keys(link), 2):
            owner, target = near.parent, far.parent
            name = plural(_role(far) if owner is target else snake(target.name))
            name = owner.names.take(name, f"{name}_by_{snake(link.name)}")
            options: Options = {"through": link.name, **(_via(near) if owner is target else {})}
            relations[owner].append(RelationDesign(name, f'list["{target.name}"]', options))
    return relations


def _via(key: ForeignKeyDesign) -> Options:
    """Return the option by which a relation picks this foreign key."""
    return {"via": key.names if len(key.names) > 1 else key.names[0]}


def _to_parent(child: ModelDesign, key: ForeignKeyDesign, options: Options) -> RelationDesign:
    """Design the relation from a row to the parent that its foreign key names."""
    role, is_optional = _role(key), any(item.nullable for item in key.fields)
    annotation = f'"{key.parent.name} | None"' if is_optional else f'"{key.parent.name}"'
    return RelationDesign(child.names.take(role, f"{role}_row"), annotation, options)


def _to_children(child: ModelDesign, key: ForeignKeyDesign, options: Options) -> RelationDesign:
    """Design the relation from a parent to the rows whose foreign key names it.

    There are `options` only if several foreign keys link the two models. The name then says which one is followed.
    """
    is_unique = key.names in child.unique_together or any("unique" in item.options for item in key.fields)
    is_one_to_one = is_unique or set(child.key) == set(key.fields)
    if is_one_to_one and not options:
        name, annotation = snake(child.name), f'"{child.name} | None"'
    else:
        name, annotation = plural(snake(child.name)), f'list["{child.name}"]'
    if options:
        name += f"_by_{_role(key)}"
    return RelationDesign(key.parent.names.take(name, f"{name}_rows"), annotation, options)


def _role(key: ForeignKeyDesign) -> str:
    """Return what the parent is to the child: `support_rep` for SupportRepId. Several fields give no such hint."""
    own_name = re.sub(r"(^|_)id$", "", snake(key.names[0])) if len(key.names) == 1 else ""
    return own_name or snake(key.parent.name)


def _link_table_keys(model: ModelDesign) -> list[ForeignKeyDesign]:
    """Return the two foreign keys of a link table. Any other table gives none.

    The two are its key, or are unique together, or are all that it has beside a key.
    """
    references = [key for key in model.foreign_keys if key.parent is not model]
    primary_key = {item.name for item in model.key}
    candidates = [primary_key, *map(set, model.unique_together), {item.name for item in model.fields} - primary_key]
    for names in candidates:
        ends = [key for key in references if names.issuperset(key.names)]
        parents = [key.parent for key in ends]
        # A third foreign key to one of the two would leave it unclear which the relation follows.
        is_clear = sum(key.parent in parents for key in references) == 2
        if len(ends) == 2 and names == {*ends[0].names, *ends[1].names} and is_clear:
            return ends
    return []
