"""Full-text search beside PostgreSQL and RediSearch."""
