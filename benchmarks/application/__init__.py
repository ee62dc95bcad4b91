"""What an application would otherwise write by hand: paging, upserts, relations in queries and percentiles."""
