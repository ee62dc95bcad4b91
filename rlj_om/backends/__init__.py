"""Where rows and indexes are kept: the lookups that find them, and the commands that change them."""
