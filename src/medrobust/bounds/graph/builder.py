"""Building a graph from tensor operations, with moves of data kept as bookkeeping until a value is needed."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from medrobust.bounds.graph.graph import Graph, Node
from medrobust.bounds.graph.linear_ops import Concatenation, Gather, Linear, Sum
from medrobust.bounds.graph.relaxations import Activation, ReLU


class Value(NamedTuple):
    """A tensor of the model that depends on the image."""

    node: int
    indices: Tensor
    """Shaped like that tensor: each element's index in the node, or -1 for a zero."""

    def rearranged(self, move: Callable[[Tensor], Tensor]) -> "Value":
        return Value(self.node, move(self.indices))


Refresh = Callable[..., tuple[Tensor | None, Tensor | None]]
"""(what a layer has learned) -> its node's weight, or None to keep it, and its bias."""


def inverse(indices: Tensor) -> Tensor:
    """For each index in the node, the element of the flattened tensor that lies there."""
    elements = torch.arange(indices.numel(), device=indices.device)
    return torch.empty_like(elements).scatter_(0, indices.flatten(), elements)


class Builder:
    def __init__(self, image: Tensor) -> None:
        """`image` is a batch of one."""
        self.device, self.nodes, self.layers = image.device, list[Node](), 0
        self.layer: int | None = None
        """The number of the layer that is being traced, among the `layers` so far that have parameters."""
        self.refreshes: dict[int, tuple[int, Refresh]] = {}
        """For each node that learns: its layer's number, and how it follows from that layer."""
        shape = tuple(image.shape)
        if len(shape) != 4:
            self.input = self.flat(self._append(Node(None, (), (image.numel(),))), shape)
        elif shape[3] <= 4 < shape[1]:  # already channels-last
            self.input = self.flat(self._append(Node(None, (), shape[1:])), shape)
        else:
            self.input = self.maps(self._append(Node(None, (), (*shape[2:], shape[1]))))

    def constant(self, value: Tensor | float) -> Tensor:
        """A float64 copy, since the model may go on to overwrite its own."""
        return torch.as_tensor(value, dtype=torch.float64, device=self.device).detach().clone()

    def flat(self, node: int, shape: Sequence[int]) -> Value:
        return Value(node, torch.arange(self.nodes[node].size, device=self.device).view(tuple(shape)))

    def maps(self, node: int) -> Value:
        """A feature map as the model sees it, (1, C, H, W)."""
        return self.flat(node, (1, *self.nodes[node].shape)).rearranged(lambda indices: indices.permute(0, 3, 1, 2))

    def affine(self, op: Linear, inputs: Sequence[int], shape: Sequence[int], bias: Tensor | None = None) -> int:
        """`bias` broadcasts against `shape`."""
        flat = None if bias is None else bias.expand(tuple(shape)).flatten()
        return self._append(Node(op, tuple(inputs), tuple(shape), flat, None if flat is None else flat.abs()))

    def laid_out(self, node: int, indices: Tensor) -> int:
        """A node of the shape of `indices` that holds those neurons in that order."""
        source = self.nodes[node]
        if torch.equal(indices, self.flat(node, source.shape).indices):
            return node
        return self.affine(
            Gather((), indices.masked_fill(indices < 0, source.size), source.size), [node], indices.shape
        )

    def as_maps(self, value: Value) -> int:
        if value.indices.dim() != 4 or len(value.indices) != 1:
            raise NotImplementedError("on anything but one image's feature maps")
        return self.laid_out(value.node, value.indices[0].permute(1, 2, 0))

    def one_to_one(self, value: Value) -> Value:
        """The same tensor, on a node with exactly its elements."""
        indices, size = value.indices.flatten(), self.nodes[value.node].size
        if len(indices) == size and (indices + 1).bincount(minlength=size + 1)[1:].all():
            return value
        if value.indices.dim() == 4 and len(value.indices) == 1:
            return self.maps(self.as_maps(value))
        return self.flat(self.laid_out(value.node, indices), value.indices.shape)

    def activation(self, op: Activation, value: Value) -> Value:
        value = self.one_to_one(value)
        return Value(self._append(Node(op, (value.node,), self.nodes[value.node].shape)), value.indices)

    def weighted_sum(self, terms: Sequence[tuple[Value, Tensor | float]], shift: Tensor | float | None = None) -> Value:
        """Σ factor·value + shift, broadcast as PyTorch would."""
        factors = [self.constant(factor) for _, factor in terms]
        bias = None if shift is None else self.constant(shift)
        shapes = [t.shape for t in (*(value.indices for value, _ in terms), *factors, bias) if t is not None]
        shape = torch.broadcast_shapes(*shapes)
        first = self.one_to_one(terms[0][0].rearranged(lambda indices: indices.expand(shape)))
        layout, order = self.nodes[first.node].shape, inverse(first.indices)

        def arranged(tensor: Tensor) -> Tensor:
            return tensor.expand(shape).flatten().index_select(0, order).view(layout)

        inputs = [first.node, *(self.laid_out(value.node, arranged(value.indices)) for value, _ in terms[1:])]
        op = Sum(tuple(f.reshape(1) if f.numel() == 1 else _per_channel(arranged(f)) for f in factors))
        return Value(self.affine(op, inputs, layout, None if bias is None else arranged(bias)), first.indices)

    def concatenation(self, values: Sequence[Value], dim: int) -> Value:
        if all(value.indices.dim() == 4 and len(value.indices) == 1 for value in values) and dim % 4 == 1:
            return self.maps(self._joined([self.as_maps(value) for value in values]))
        node = self._joined([self.laid_out(value.node, value.indices.flatten()) for value in values])
        parts = torch.arange(self.nodes[node].size, device=self.device).split([v.indices.numel() for v in values])
        return Value(node, torch.cat([p.view(v.indices.shape) for p, v in zip(parts, values, strict=True)], dim))

    def channels(self, value: Value) -> Tensor:
        """The channel of each neuron of the value's node, in a shape that broadcasts against the node's."""
        numbers = torch.arange(value.indices.shape[1], device=self.device).view(-1, *[1] * (value.indices.dim() - 2))
        by_neuron = numbers.expand(value.indices.shape).flatten()[inverse(value.indices)]
        return _per_channel(by_neuron.view(self.nodes[value.node].shape))

    def learns(self, node: int, refresh: Refresh) -> None:
        if self.layer is not None:
            self.refreshes[node] = self.layer, refresh

    def maximum(self, a: Value, b: Value) -> Value:
        """max(a, b) = a + relu(b − a), so max pooling needs no rules of its own, in any method."""
        excess = self.activation(ReLU(), self.weighted_sum([(b, 1.0), (a, -1.0)]))
        result = self.weighted_sum([(a, 1.0), (excess, 1.0)])
        self.nodes[result.node] = replace(self.nodes[result.node], larger_of=(a.node, b.node))
        return result

    def finish(self, output: Value) -> Graph:
        del self.nodes[self.laid_out(output.node, output.indices.flatten()) + 1 :]
        return Graph(simplified(self.nodes), inverse(self.input.indices))

    def _joined(self, inputs: list[int]) -> int:
        widths = tuple(self.nodes[node].shape[-1] for node in inputs)
        return self.affine(Concatenation((), widths), inputs, (*self.nodes[inputs[0]].shape[:-1], sum(widths)))

    def _append(self, node: Node) -> int:
        self.nodes.append(node)
        return len(self.nodes) - 1


def simplified(nodes: list[Node]) -> tuple[Node, ...]:
    return tuple(_needed(_fused(_needed(nodes))))


def _per_channel(values: Tensor) -> Tensor:
    """One value for each channel, if they are the same at every position."""
    channels = values.flatten(0, -2)[0] if values.dim() > 1 else values
    return channels if (values == channels).all() else values


def _needed(nodes: list[Node]) -> list[Node]:
    """Only what the last node depends on, renumbered."""
    used = {0, len(nodes) - 1}
    for number in reversed(range(len(nodes))):
        if number in used:
            used.update(nodes[number].inputs)
    new = {old: number for number, old in enumerate(sorted(used))}

    def renumbered(node: Node) -> Node:
        pair = node.larger_of and (new[node.larger_of[0]], new[node.larger_of[1]])
        return replace(node, inputs=tuple(new[i] for i in node.inputs), larger_of=pair)

    return [renumbered(nodes[old]) for old in sorted(used)]


def _fused(nodes: list[Node]) -> list[Node]:
    """Fold a scale and shift, such as batch norm, into the layer before it."""
    readers = Counter(i for node in nodes for i in node.inputs)
    nodes, folds = list(nodes), [0] * len(nodes)
    for number, node in enumerate(nodes):
        if not isinstance(node.op, Sum) or len(node.inputs) > 1 or readers[node.inputs[0]] > 1:
            continue
        source, factors = nodes[node.inputs[0]], node.op.weights[0]
        # Each fold rounds the weights again, and the rounding term allows for only so many.
        if factors.dim() > 1 or not isinstance(source.op, Linear) or folds[node.inputs[0]] >= 8:
            continue
        if op := source.op.scaled(factors):
            each = factors.expand(node.shape).flatten()
            bias, size = (torch.zeros_like(each) if t is None else t for t in (node.bias, node.bias_size))
            bias = bias if source.bias is None else bias + each * source.bias
            size = size if source.bias_size is None else size + each.abs() * source.bias_size
            nodes[number], folds[number] = Node(op, source.inputs, node.shape, bias, size), folds[node.inputs[0]] + 1
    return nodes
