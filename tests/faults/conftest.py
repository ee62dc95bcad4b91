from tests.maintenance.conftest import database, start

__all__ = ["database", "start"]
