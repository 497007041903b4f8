"""Verdicts, clinical metrics and their intervals."""
