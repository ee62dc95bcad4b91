"""The row that a model was read from, and the errors for using the model on another row with the same key."""

from typing import Any

from rlj_om.errors import ConflictError
from rlj_om.schema.records.table_identity import TableIdentity
from rlj_om.schema.tables.table import Table
from rlj_om.wire.generator_blocks import refuse_leaked_block

_attribute = object.__getattribute__


def origin_of(model: Any) -> bytes | None:
    """Return the text of a model's row as it was last read or written, or None for a new model."""
    try:  # pydantic's __getattr__ is slow to say that a new model has none
        text: bytes | None = _attribute(model, "_origin")
    except AttributeError:
        return None
    return text


def refuse_other_tenant(table: Table, read_under: str, in_force: str) -> None:
    """Raise ConflictError if a row was read under another key prefix than the one in force.

    Each tenant has its own prefix, and may have another row with the same key. `read_under` is empty if the prefix is
    not known, and nothing is then refused.
    """
    if read_under and read_under != in_force:
        raise ConflictError(
            f"This {table.name} is a row of {read_under}*, but the tenant in force has its rows at {in_force}*. Use "
            "the model under the using() that it was read in. To copy it here, use save(nx=True) or save(force=True).",
            model=table.model,
            stale=True,
        )


def refuse_other_server(table: Table, read_from: TableIdentity, in_force: TableIdentity) -> None:
    """Raise ConflictError if a row was read from another server's table than the one in force."""
    # Both must differ: a replica has the same table at another address, and a restore makes another table at the same
    # one. `database` is the server's address and the database's number, or is empty if they are not known.
    if read_from.table_id != in_force.table_id and read_from.database not in ("", in_force.database):
        raise ConflictError(
            f"This {table.name} was read from {read_from.database}, but the server in force is {in_force.database}. "
            "Use the model under the using() that it was read in. To copy it here, use save(nx=True) or "
            "save(force=True).",
            model=table.model,
            stale=True,
        )


def refuse_other_tenants_model(model: Any) -> None:
    """Raise ConflictError if a model was read or saved under another tenant than the one in force."""
    if origin_of(model):
        refuse_leaked_block()  # a generator's using() block that covers its caller would put the wrong tenant in force
        # `_birth` identifies the table that the model was read from or saved in. A table's prefix includes the tenant.
        refuse_other_tenant(model.__table__, model._birth.prefix, model.__table__.prefix)


def lapsed_error(table: Table, key: Any) -> ConflictError:
    """Return the error for a model whose row was due to expire by now, where a row with another deadline is stored."""
    return ConflictError(
        f"{table.name} {key} has outlived the time to live that it was read with, so the row with its key may now be "
        "another. Read it again.",
        model=table.model,
        key=key,
        stale=True,
    )
