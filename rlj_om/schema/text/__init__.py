"""Full-text search without any I/O: the analyser, what a search asks for, its ranking, and snippets."""
