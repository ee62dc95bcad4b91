"""The public names, which `rlj_om` gives out."""

from typing import TYPE_CHECKING

from redis_om import (
    GeoFilter,
    KNNExpression,
    QueryNotSupportedError,
    QuerySyntaxError,
    RedisModelError,
    VectorFieldOptions,
)

from rlj_om.api.blocks.atomic import atomic
from rlj_om.api.blocks.transaction import Transaction, autonomous, on_commit, transaction
from rlj_om.api.changed_fields import changed_fields
from rlj_om.api.connection import connect, connected, using
from rlj_om.api.coverage import without_tenants
from rlj_om.api.description import FieldDescription, ForeignKeyDescription, ModelDescription, current_tenant, describe
from rlj_om.api.expressions.fields import Field
from rlj_om.api.expressions.functions import func
from rlj_om.api.expressions.relations import Rel, relation
from rlj_om.api.expressions.sources import alias, exists
from rlj_om.api.expressions.terms import Condition, Expr, asc, col, desc
from rlj_om.api.feeds import aconsume, afeed, consume, feed
from rlj_om.api.maintenance import (
    aall_tenants,
    acheck,
    aconvert,
    adrop,
    all_tenants,
    amigrate,
    arewrite,
    astatus,
    astored_models,
    asweep,
    check,
    convert,
    drop,
    migrate,
    rewrite,
    status,
    stored_models,
    sweep,
)
from rlj_om.api.models.hash_model import HashModel
from rlj_om.api.models.model import EmbeddedJsonModel, JsonModel, RedisModel
from rlj_om.api.queries.pagination import Page
from rlj_om.api.queries.query import Joined, Query, Rows
from rlj_om.api.redis_om_names import FindQuery, Migrator, get_redis_connection, has_redis_json, has_redisearch
from rlj_om.api.registry import all_models
from rlj_om.api.rows import Row
from rlj_om.errors import (
    ConflictError,
    DeletedError,
    ForeignKeyError,
    IntegrityError,
    LimitError,
    NotFoundError,
    NotLoadedError,
    PartitionError,
    QueryError,
    RljError,
    SchemaError,
    ServerError,
    SnapshotError,
    StorageError,
    UniqueError,
    UnreachableError,
)
from rlj_om.maintenance.status import TableStatus
from rlj_om.maintenance.steps.jobs import Problem
from rlj_om.private_server import embedded
from rlj_om.schema.records.meta_indexes import Rollup
from rlj_om.schema.tables.cache import Cache
from rlj_om.schema.tables.constraints import ForeignKey, Unique
from rlj_om.statements.statement import Statement, asql, sql, sql_tables
from rlj_om.wire.tracing import TracedCall, trace
from rlj_om.write.row_changes import Change

if TYPE_CHECKING:  # it is built at run time from redis-om's
    from pydantic_extra_types.coordinate import Coordinate as Coordinates
else:
    from rlj_om.api.coordinates import Coordinates

__all__ = [
    "Cache",
    "Change",
    "Condition",
    "ConflictError",
    "Coordinates",
    "DeletedError",
    "EmbeddedJsonModel",
    "Expr",
    "Field",
    "FieldDescription",
    "FindQuery",
    "ForeignKey",
    "ForeignKeyDescription",
    "ForeignKeyError",
    "GeoFilter",
    "HashModel",
    "IntegrityError",
    "Joined",
    "JsonModel",
    "KNNExpression",
    "LimitError",
    "Migrator",
    "ModelDescription",
    "NotFoundError",
    "NotLoadedError",
    "Page",
    "PartitionError",
    "Problem",
    "Query",
    "QueryError",
    "QueryNotSupportedError",
    "QuerySyntaxError",
    "RedisModel",
    "RedisModelError",
    "Rel",
    "RljError",
    "Rollup",
    "Row",
    "Rows",
    "SchemaError",
    "ServerError",
    "SnapshotError",
    "Statement",
    "StorageError",
    "TableStatus",
    "TracedCall",
    "Transaction",
    "Unique",
    "UniqueError",
    "UnreachableError",
    "VectorFieldOptions",
    "aall_tenants",
    "acheck",
    "aconsume",
    "aconvert",
    "adrop",
    "afeed",
    "alias",
    "all_models",
    "all_tenants",
    "amigrate",
    "arewrite",
    "asc",
    "asql",
    "astatus",
    "astored_models",
    "asweep",
    "atomic",
    "autonomous",
    "changed_fields",
    "check",
    "col",
    "connect",
    "connected",
    "consume",
    "convert",
    "current_tenant",
    "desc",
    "describe",
    "drop",
    "embedded",
    "exists",
    "feed",
    "func",
    "get_redis_connection",
    "has_redis_json",
    "has_redisearch",
    "migrate",
    "on_commit",
    "relation",
    "rewrite",
    "sql",
    "sql_tables",
    "status",
    "stored_models",
    "sweep",
    "trace",
    "transaction",
    "using",
    "without_tenants",
]
