"""What rlj-om 0.2.0 (commit 41f8a36) stored for `shop.fill`: keys as Redis commands, and dumps. Never edit them."""
