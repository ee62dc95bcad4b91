"""Values as people and spreadsheets write them in files."""
