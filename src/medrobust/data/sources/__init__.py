"""Kinds of data set: folders, archives and known sets."""
