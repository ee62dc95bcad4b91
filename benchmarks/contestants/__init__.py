"""Each library's code for the same work, as its own users would write it."""
