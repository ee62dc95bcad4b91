"""Moving rows in and out of tables, through CSV, JSON Lines and Parquet files, and dumps."""

from rlj_om.bulk.async_calls import aexport, aload
from rlj_om.bulk.backups import RowCounts, adump, arestore, dump, restore
from rlj_om.bulk.errors import FileError
from rlj_om.bulk.exporting import export
from rlj_om.bulk.loading import load
from rlj_om.bulk.values import spreadsheets
from rlj_om.bulk.values.conventions import LoadOptions

__all__ = [
    "FileError",
    "LoadOptions",
    "RowCounts",
    "adump",
    "aexport",
    "aload",
    "arestore",
    "dump",
    "export",
    "load",
    "restore",
    "spreadsheets",
]
