"""A forum whose tenants share tables, beside SQLAlchemy on PostgreSQL. Its rows and queries are in tests/support."""
