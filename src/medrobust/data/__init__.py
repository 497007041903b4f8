"""Reading, caching, splitting and batching labelled images."""
