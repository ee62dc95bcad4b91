"""The kinds of value that a field can hold, and how each is compared and indexed."""
