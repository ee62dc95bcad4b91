"""What each everyday call costs the server, beside redis-om."""
