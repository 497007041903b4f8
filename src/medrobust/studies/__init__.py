"""Methods x repeats: plan, train, audit, collect."""
