"""From result tables to one self-contained HTML page. Nothing here reads a model."""
