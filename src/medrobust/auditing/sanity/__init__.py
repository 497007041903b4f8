"""The audit's checks on the model and on its own attacks."""
