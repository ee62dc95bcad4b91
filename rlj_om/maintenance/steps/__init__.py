"""What the long operations share: walks over a table, reports, and steps that are safe beside live writers."""
