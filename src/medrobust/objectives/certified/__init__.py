"""Certified training: objectives that make a network provable."""
