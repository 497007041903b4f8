"""Classifiers, their margin, and their file."""
