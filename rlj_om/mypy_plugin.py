"""A plugin with which mypy reports a missing argument for a field that is declared with `Field(...)`.

The standard way to describe a field to a type checker cannot say that `auto=True` gives it a value, so the models do
not use it. The plugin turns it on, after rewriting each call of `Field` to say with `default=` if it may be left out.
"""

from collections.abc import Callable

from mypy.nodes import ARG_NAMED, ARG_POS, AssignmentStmt, CallExpr, EllipsisExpr, RefExpr, TempNode, TypeInfo
from mypy.plugin import ClassDefContext, Plugin
from mypy.semanal_shared import find_dataclass_transform_spec, parse_bool
from mypy.types import AnyType, TypeOfAny

_MODEL, _FIELD = "rlj_om.api.models.readable_model.Base", "rlj_om.api.expressions.fields.Field"
# A foreign key may get its value from a relation.
_OPTIONS_THAT_GIVE_A_VALUE = {"default", "default_factory", "auto", "auto_now", "auto_now_add", "expire", "foreign_key"}
_FLAGS = {"auto", "auto_now", "auto_now_add"}


def _may_be_left_out(call: CallExpr) -> bool:
    """Tell whether a call of `Field` gives the field a value, or has unpacked arguments that might."""
    for kind, name, value in zip(call.arg_kinds, call.arg_names, call.args, strict=True):
        if kind.is_star():
            return True
        is_off = isinstance(value, EllipsisExpr) or (name in _FLAGS and parse_bool(value) is False)
        if (kind == ARG_POS or name in _OPTIONS_THAT_GIVE_A_VALUE) and not is_off:
            return True
    return False


def _rewrite(call: CallExpr) -> None:
    """Give the call `default=` only if the field may be left out. Its alias goes too, since its name is accepted."""
    is_optional = _may_be_left_out(call)
    kept = [
        (name, value)
        for kind, name, value in zip(call.arg_kinds, call.arg_names, call.args, strict=True)
        if kind == ARG_NAMED and name not in ("default", "alias")
    ]
    if is_optional:
        kept.append(("default", TempNode(AnyType(TypeOfAny.special_form))))
    call.arg_names, call.args = [name for name, _ in kept], [value for _, value in kept]
    call.arg_kinds = [ARG_NAMED] * len(kept)


def _describe_fields(context: ClassDefContext) -> None:
    """Have mypy read a model's calls of `Field`, as it reads those of a dataclass."""
    spec = find_dataclass_transform_spec(context.cls)
    if spec and _FIELD not in spec.field_specifiers:
        spec.field_specifiers += (_FIELD,)
    for statement in context.cls.defs.body:
        call = statement.rvalue if isinstance(statement, AssignmentStmt) else None
        if isinstance(call, CallExpr) and isinstance(call.callee, RefExpr) and call.callee.fullname == _FIELD:
            _rewrite(call)


class _ModelPlugin(Plugin):
    def get_base_class_hook(self, fullname: str) -> Callable[[ClassDefContext], None] | None:
        symbol = self.lookup_fully_qualified(fullname)
        is_model = symbol and isinstance(symbol.node, TypeInfo) and symbol.node.has_base(_MODEL)
        return _describe_fields if is_model else None


def plugin(version: str) -> type[Plugin]:
    """Return the plugin's class. mypy calls this."""
    return _ModelPlugin
