"""Linear bound propagation: CROWN and α-CROWN."""
