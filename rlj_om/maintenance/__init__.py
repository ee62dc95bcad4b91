"""Long operations on whole tables: migrating, checking, repairing and converting."""
