"""A model as a graph of affine maps and activations, traced from PyTorch."""

from medrobust.bounds.graph.graph import Graph, Node
from medrobust.bounds.graph.linear_ops import Dense, Linear
from medrobust.bounds.graph.relaxations import Activation, ReLU, dot
from medrobust.bounds.graph.trace import UnboundableError, read_graph
from medrobust.bounds.graph.windows import moved

__all__ = ["Activation", "Dense", "Graph", "Linear", "Node", "ReLU", "UnboundableError", "dot", "moved", "read_graph"]
