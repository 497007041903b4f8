"""A model as a graph of affine maps and activations, traced from PyTorch."""
