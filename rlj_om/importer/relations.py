"""Designs and names the relations that the models' foreign keys allow."""

import re
from collections import Counter
from dataclasses import dataclass
from itertools import permutations

from rlj_om.importer.design import FieldDesign, ModelDesign
from rlj_om.importer.names import plural, snake


@dataclass
class RelationDesign:
    """A `relation()` that will be written in a model."""

    name: str
    annotation: str
    options: dict[str, str]


def relations_of(models: list[ModelDesign]) -> dict[ModelDesign, list[RelationDesign]]:
    """Return each model's relations: to its parents, to its children, and through link tables."""
    relations: dict[ModelDesign, list[RelationDesign]] = {model: [] for model in models}
    foreign_keys = [(child, item, item.parent) for child in models for item in child.fields if item.parent]
    keys_between = Counter(frozenset((child, parent)) for child, _, parent in foreign_keys)

    def options_for(child: ModelDesign, item: FieldDesign, parent: ModelDesign) -> dict[str, str]:
        is_ambiguous = child is parent or keys_between[frozenset((child, parent))] > 1
        return {"via": item.name} if is_ambiguous else {}

    for child, item, parent in foreign_keys:  # these first, to have the best names
        relations[child].append(_to_parent(child, item, parent, options_for(child, item, parent)))
    for child, item, parent in foreign_keys:
        relations[parent].append(_to_children(child, item, parent, options_for(child, item, parent)))
    for link in models:
        for (near_key, owner), (far_key, target) in permutations(_link_table_keys(link), 2):
            name = plural(_role(far_key, target) if owner is target else snake(target.name))
            name = owner.names.take(name, f"{name}_by_{snake(link.name)}")
            options = {"through": link.name}
            if owner is target:
                options["via"] = near_key.name
            relations[owner].append(RelationDesign(name, f'list["{target.name}"]', options))
    return relations


def _to_parent(child: ModelDesign, item: FieldDesign, parent: ModelDesign, options: dict[str, str]) -> RelationDesign:
    """Design the relation from a row to the parent that its foreign key `item` names."""
    role = _role(item, parent)
    annotation = f'"{parent.name} | None"' if item.nullable else f'"{parent.name}"'
    return RelationDesign(child.names.take(role, f"{role}_row"), annotation, options)


def _to_children(child: ModelDesign, item: FieldDesign, parent: ModelDesign, options: dict[str, str]) -> RelationDesign:
    """Design the relation from a parent to the rows whose foreign key `item` names it."""
    is_one_to_one = child.key == [item] or "unique" in item.options
    if is_one_to_one and not options:
        name, annotation = snake(child.name), f'"{child.name} | None"'
    else:
        name, annotation = plural(snake(child.name)), f'list["{child.name}"]'
    if options:
        name += f"_by_{_role(item, parent)}"
    return RelationDesign(parent.names.take(name, f"{name}_rows"), annotation, options)


def _role(item: FieldDesign, parent: ModelDesign) -> str:
    """Return what the parent is to the child: `support_rep` for SupportRepId."""
    return re.sub(r"(^|_)id$", "", snake(item.name)) or snake(parent.name)


def _link_table_keys(model: ModelDesign) -> list[tuple[FieldDesign, ModelDesign]]:
    """Return the two foreign keys of a link table, each with its parent. Any other table gives none.

    The two are its key, or are unique together, or are all that it has beside a key.
    """
    references = [(item, item.parent) for item in model.fields if item.parent and item.parent is not model]
    key = {item.name for item in model.key}
    candidates = [key, *map(set, model.unique_together), {item.name for item in model.fields} - key]
    for names in candidates:
        ends = [(item, parent) for item, parent in references if item.name in names]
        parents = [parent for _, parent in ends]
        # A third foreign key to one of the two would leave it unclear which the relation follows.
        is_clear = sum(parent in parents for _, parent in references) == 2
        if len(names) == len(ends) == 2 and is_clear:
            return ends
    return []
