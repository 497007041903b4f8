"""From an audit's state to its result tables."""
