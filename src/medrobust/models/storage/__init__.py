"""The model file, its record, and telling models apart."""
