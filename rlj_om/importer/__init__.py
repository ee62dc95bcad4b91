"""Imports a SQL database: its tables become models, and its rows are copied."""

from rlj_om.importer.importing import Imported, import_database

__all__ = ["Imported", "import_database"]
