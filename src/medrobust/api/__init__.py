"""The public functions, one file for each kind. `medrobust` itself imports them, on first use."""
