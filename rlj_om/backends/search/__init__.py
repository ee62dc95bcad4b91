"""The `search` backend: redis-om's own keys, found through RediSearch."""
