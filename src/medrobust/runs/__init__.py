"""A finished audit or study on disk: its folder, and the call that made it."""
