"""Building a graph from tensor operations, with moves of data kept as bookkeeping until a value is needed."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from medrobust.bounds.graph.graph import Graph, Node
from medrobust.bounds.graph.linear_ops import Concatenation, Gather, Linear, Sum
from medrobust.bounds.graph.relaxations import Activation


class Value(NamedTuple):
    """A tensor of the model that depends on the image."""

    node: int
    places: Tensor
    """Shaped like that tensor: each element's place in the node, or -1 for a zero."""

    def rearranged(self, move: Callable[[Tensor], Tensor]) -> "Value":
        return Value(self.node, move(self.places))


Remake = Callable[..., tuple[Tensor | None, Tensor | None]]
"""(what a layer has learned) -> its node's weight, or None to keep it, and its bias."""


def constant(value: Tensor | float, like: Tensor) -> Tensor:
    """A copy, since the model may go on to overwrite its own."""
    return torch.as_tensor(value, dtype=torch.float64, device=like.device).detach().clone()


def inverse(places: Tensor) -> Tensor:
    """For each place in the node, the element of the flattened tensor that lies there."""
    elements = torch.arange(places.numel(), device=places.device)
    return torch.empty_like(elements).scatter_(0, places.flatten(), elements)


class Builder:
    def __init__(self, image: Tensor) -> None:
        """`image` is a batch of one."""
        self.device, self.nodes = image.device, list[Node]()
        self.layer: int | None = None
        """The number of the layer that is being read, among those that learn."""
        self.remakes: dict[int, tuple[int, Remake]] = {}
        """For each node that learns: its layer's number, and how it follows from that layer."""
        shape = tuple(image.shape)
        if len(shape) != 4:
            self.input = self.flat(self._append(Node(None, (), (image.numel(),))), shape)
        elif shape[3] <= 4 < shape[1]:  # already channels-last
            self.input = self.flat(self._append(Node(None, (), shape[1:])), shape)
        else:
            self.input = self.maps(self._append(Node(None, (), (*shape[2:], shape[1]))))

    def flat(self, node: int, shape: Sequence[int]) -> Value:
        return Value(node, torch.arange(self.nodes[node].size, device=self.device).view(tuple(shape)))

    def maps(self, node: int) -> Value:
        """A feature map as the model sees it, (1, C, H, W)."""
        return self.flat(node, (1, *self.nodes[node].shape)).rearranged(lambda places: places.permute(0, 3, 1, 2))

    def affine(self, op: Linear, inputs: Sequence[int], shape: Sequence[int], bias: Tensor | None = None) -> int:
        """`bias` broadcasts against `shape`."""
        flat = None if bias is None else bias.expand(tuple(shape)).flatten()
        return self._append(Node(op, tuple(inputs), tuple(shape), flat, None if flat is None else flat.abs()))

    def laid_out(self, node: int, places: Tensor) -> int:
        """A node of the shape of `places` that holds those units in that order."""
        source = self.nodes[node]
        if places.shape == source.shape and torch.equal(
            places.flatten(), torch.arange(source.size, device=self.device)
        ):
            return node
        return self.affine(Gather((), places.masked_fill(places < 0, source.size), source.size), [node], places.shape)

    def as_maps(self, value: Value) -> int:
        if value.places.dim() != 4 or len(value.places) != 1:
            raise NotImplementedError("on anything but one image's feature maps")
        return self.laid_out(value.node, value.places[0].permute(1, 2, 0))

    def one_to_one(self, value: Value) -> Value:
        """The same tensor, on a node with exactly its elements."""
        places, size = value.places.flatten(), self.nodes[value.node].size
        if len(places) == size and (places + 1).bincount(minlength=size + 1)[1:].all():
            return value
        if value.places.dim() == 4 and len(value.places) == 1:
            return self.maps(self.as_maps(value))
        return self.flat(self.laid_out(value.node, places), value.places.shape)

    def activation(self, op: Activation, value: Value) -> Value:
        value = self.one_to_one(value)
        return Value(self._append(Node(op, (value.node,), self.nodes[value.node].shape)), value.places)

    def weighted_sum(self, terms: Sequence[tuple[Value, Tensor | float]], shift: Tensor | float | None = None) -> Value:
        """Σ factor·value + shift, broadcast as PyTorch would."""
        factors = [constant(factor, self.input.places) for _, factor in terms]
        bias = None if shift is None else constant(shift, self.input.places)
        shapes = [t.shape for t in (*(value.places for value, _ in terms), *factors, bias) if t is not None]
        shape = torch.broadcast_shapes(*shapes)
        first = self.one_to_one(terms[0][0].rearranged(lambda places: places.expand(shape)))
        layout, order = self.nodes[first.node].shape, inverse(first.places)

        def arranged(tensor: Tensor) -> Tensor:
            return tensor.expand(shape).flatten().index_select(0, order).view(layout)

        inputs = [first.node, *(self.laid_out(value.node, arranged(value.places)) for value, _ in terms[1:])]
        op = Sum(
            tuple(factor.reshape(1) if factor.numel() == 1 else _per_channel(arranged(factor)) for factor in factors)
        )
        return Value(self.affine(op, inputs, layout, None if bias is None else arranged(bias)), first.places)

    def concatenation(self, values: Sequence[Value], dim: int) -> Value:
        if all(value.places.dim() == 4 and len(value.places) == 1 for value in values) and dim % 4 == 1:
            return self.maps(self._joined([self.as_maps(value) for value in values]))
        node = self._joined([self.laid_out(value.node, value.places.flatten()) for value in values])
        parts = torch.arange(self.nodes[node].size, device=self.device).split([v.places.numel() for v in values])
        return Value(node, torch.cat([p.view(v.places.shape) for p, v in zip(parts, values, strict=True)], dim))

    def channels(self, value: Value) -> Tensor:
        """The channel of each unit of the value's node, in a shape that broadcasts against the node's."""
        numbers = torch.arange(value.places.shape[1], device=self.device).view(-1, *[1] * (value.places.dim() - 2))
        by_unit = numbers.expand(value.places.shape).flatten()[inverse(value.places)]
        return _per_channel(by_unit.view(self.nodes[value.node].shape))

    def learns(self, node: int, remake: Remake) -> None:
        if self.layer is not None:
            self.remakes[node] = self.layer, remake

    def mark_as_larger(self, result: Value, a: Value, b: Value) -> None:
        self.nodes[result.node] = replace(self.nodes[result.node], larger_of=(a.node, b.node))

    def finish(self, output: Value) -> Graph:
        del self.nodes[self.laid_out(output.node, output.places.flatten()) + 1 :]
        return Graph(simplified(self.nodes), inverse(self.input.places))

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
