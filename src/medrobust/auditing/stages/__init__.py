"""The stages that attack and certify."""
