"""Clinical metrics and their confidence intervals."""
