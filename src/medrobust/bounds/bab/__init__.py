"""Branch and bound: complete verification."""
