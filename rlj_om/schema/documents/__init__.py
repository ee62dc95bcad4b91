"""Between models and the JSON documents that are stored."""
