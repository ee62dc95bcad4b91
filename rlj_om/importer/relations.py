"""The relations that the models' foreign keys allow, and their names."""

import re
from collections import Counter
from dataclasses import dataclass
from itertools import permutations

from rlj_om.importer.design import FieldDesign, ModelDesign
from rlj_om.importer.names import plural, snake


@dataclass
class RelationDesign:
    name: str
    annotation: str
    options: dict[str, str]


def relations_of(models: list[ModelDesign]) -> dict[ModelDesign, list[RelationDesign]]:
    found: dict[ModelDesign, list[RelationDesign]] = {model: [] for model in models}
    links = [(child, item, item.parent) for child in models for item in child.fields if item.parent]
    between = Counter(frozenset((child, parent)) for child, _, parent in links)

    def via(child: ModelDesign, item: FieldDesign, parent: ModelDesign) -> dict[str, str]:
        return {"via": item.name} if child is parent or between[frozenset((child, parent))] > 1 else {}

    for child, item, parent in links:  # these first, to have the best names
        name = child.names.take(_role(item, parent), f"{_role(item, parent)}_row")
        found[child].append(
            RelationDesign(name, f'"{parent.name}{" | None" * item.nullable}"', via(child, item, parent))
        )
    for child, item, parent in links:
        options = via(child, item, parent)
        if not options and (child.key == [item] or "unique" in item.options):
            name, annotation = snake(child.name), f'"{child.name} | None"'
        else:
            name, annotation = plural(snake(child.name)), f'list["{child.name}"]'
        name += f"_by_{_role(item, parent)}" if options else ""
        found[parent].append(RelationDesign(parent.names.take(name, f"{name}_rows"), annotation, options))
    for link in models:
        for (near, ours), (far, theirs) in permutations(_linked_by(link), 2):
            name = plural(_role(far, theirs) if ours is theirs else snake(theirs.name))
            name = ours.names.take(name, f"{name}_by_{snake(link.name)}")
            options = {"through": link.name} | ({"via": near.name} if ours is theirs else {})
            found[ours].append(RelationDesign(name, f'list["{theirs.name}"]', options))
    return found


def _role(item: FieldDesign, parent: ModelDesign) -> str:
    """What the parent is to the child: `support_rep` for SupportRepId."""
    return re.sub(r"(^|_)id$", "", snake(item.name)) or snake(parent.name)


def _linked_by(model: ModelDesign) -> list[tuple[FieldDesign, ModelDesign]]:
    """Finds the two foreign keys of a link table, each with its parent. Any other table gives none.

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
