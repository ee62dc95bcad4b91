"""Describes the sorted-set indexes: the spans that conditions select, and how scripts find their entries."""
