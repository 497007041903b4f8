"""Reading a graph from an nn.Module, by watching it run once.

Whatever does not depend on the image is simply computed. Whatever does goes through a rule, or is refused by name.
"""

import math
import random
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from medrobust.bounds.builder import Builder, Value
from medrobust.bounds.graph import Graph
from medrobust.bounds.rules import LAYERS, MOVES, RULES
from medrobust.devices import full_precision, seeded
from medrobust.engine import Exact
from medrobust.errors import InputError
from medrobust.models.margin import class_scores
from medrobust.models.modes import evaluating
from medrobust.models.operators import operator_name

# These read their first argument's description, never its values.
_DESCRIPTIONS = {
    *("shape", "size", "dim", "ndim", "numel", "len", "dtype", "device", "layout", "stride", "is_contiguous"),
    *("is_floating_point", "is_cuda", "is_nested", "requires_grad", "hash"),
    *("new_tensor", "new_zeros", "new_ones", "new_full", "zeros_like", "ones_like", "full_like"),
}
# These take only a type or a shape from their second argument.
_IMITATIONS = {"to", "type_as", "expand_as", "view_as"}


class UnboundableError(InputError):
    """The model does something that the bounds have no rule for."""


class Reading(NamedTuple):
    graph: Graph
    builder: Builder
    """Holds the nodes as they were before folding."""
    layers: int
    """How many calls of a layer that learns there were."""


def read_graph(model: nn.Module, x: Tensor, *, as_classifier: bool = True) -> Graph:
    """The graph of the model in evaluation mode, checked against the model itself on `x` and beside it."""
    return read(model, x, as_classifier=as_classifier, to_train=False).graph


def read(model: nn.Module, x: Tensor, *, as_classifier: bool, to_train: bool) -> Reading:
    """`to_train` refuses a parameter that is used outside the layers whose weights can be read anew."""
    if any(isinstance(module, torch.jit.ScriptModule) for module in model.modules()):
        raise UnboundableError("A TorchScript module cannot be bounded. Use the nn.Module that it came from.")
    image = x[:1].detach().clone()
    recorder = _Recorder(image)
    with evaluating(model), full_precision(x.device), torch.no_grad(), seeded(0, x.device):
        before = torch.get_rng_state(), random.getstate()
        with torch.set_grad_enabled(to_train), recorder:
            output = model(image)
            output = class_scores(output) if as_classifier else output
        if not torch.equal(before[0], torch.get_rng_state()) or before[1] != random.getstate():
            raise UnboundableError("A model that draws random numbers cannot be bounded.")
        value = recorder.value_of(output)
        if not isinstance(value, Value):
            raise UnboundableError("The model's output does not follow from its input by PyTorch operations.")
        graph = recorder.builder.finish(value)

        probes = torch.cat([x[:3], image.lerp(torch.rand_like(image), 0.1)])
        expected = Exact(model)(probes)
    expected = (class_scores(expected) if as_classifier else expected).reshape(len(probes), -1).double()
    values = graph.values(graph.flatten(probes.double()))
    # The model's own rounding error goes by its largest intermediate value.
    tolerance = 1e-3 * float(expected.abs().max()) + 1e-5 * max(float(value.abs().max()) for value in values)
    if not (values[-1] - expected).abs().max() <= tolerance < math.inf:
        raise UnboundableError("The model cannot be bounded: it is not one fixed, finite function of each image.")
    return Reading(graph, recorder.builder, recorder.layers)


class _Recorder(TorchFunctionMode):
    def __init__(self, image: Tensor) -> None:
        super().__init__()
        self.builder, self.layers = Builder(image), 0
        # Holding each tensor keeps its id from being reused. None marks one that was changed through another view.
        self._known: dict[int, tuple[Tensor, Value | None]] = {id(image): (image, self.builder.input)}

    def value_of(self, argument: Any) -> Any:
        if isinstance(argument, list | tuple) and not isinstance(argument, torch.Size):
            return (list if isinstance(argument, list) else tuple)(map(self.value_of, argument))
        if id(argument) not in self._known:
            return argument
        if (value := self._known[id(argument)][1]) is None:
            raise UnboundableError("The model cannot be bounded: it changes a tensor in place through a view of it.")
        return value

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs, name = kwargs or {}, operator_name(func)
        self.builder.layer = self.layers if name in LAYERS else None
        self.layers += name in LAYERS
        tensors = list(_tensors([args, list(kwargs.values())]))
        followed = [t for t in tensors if id(t) in self._known]
        if not followed or self._ignores_values(name, args, followed):
            return func(*args, **kwargs)
        if name not in RULES and name not in MOVES:
            raise UnboundableError(f"The operator {name!r} cannot be bounded.")
        learns = torch.is_grad_enabled() and any(t.requires_grad and id(t) not in self._known for t in tensors)
        if learns and name not in LAYERS:
            raise UnboundableError(f"The operator {name!r}, with a learned operand, cannot be trained by a bound.")

        given, named = self.value_of(args), {key: self.value_of(value) for key, value in kwargs.items()}
        versions = {id(tensor): (tensor, tensor._version) for tensor in tensors}
        try:
            values = _move(func, given, named) if name in MOVES else [RULES[name](self.builder, *given, **named)]
        except (RuntimeError, TypeError, ValueError, LookupError, AttributeError) as error:
            use = str(error) if isinstance(error, NotImplementedError) else "with these arguments"
            raise UnboundableError(f"The operator {name!r} {use} cannot be bounded.") from error
        output = func(*args, **kwargs)
        for tensor, version in versions.values():
            if tensor._version != version:
                self._forget_views(tensor, name)
        for tensor, value in zip(_tensors(output), values, strict=True):
            if tensor.dtype not in (torch.float32, torch.float64) or tensor.shape != value.places.shape:
                raise UnboundableError(f"The operator {name!r}, giving {tensor.dtype}, cannot be bounded.")
            self._known[id(tensor)] = tensor, value
        return output

    def _ignores_values(self, name: str, args: tuple[Any, ...], followed: list[Tensor]) -> bool:
        if name in _DESCRIPTIONS:
            return len(followed) == 1 and bool(args) and followed[0] is args[0]
        return name == "result_type" or (name in _IMITATIONS and id(args[0]) not in self._known)

    def _forget_views(self, changed: Tensor, name: str) -> None:
        if id(changed) not in self._known and changed._base is not None:
            raise UnboundableError(f"The operator {name!r}, writing into part of a tensor, cannot be bounded.")
        memory = changed.untyped_storage().data_ptr()
        for key, (tensor, _) in self._known.items():
            if tensor.untyped_storage().data_ptr() == memory:
                self._known[key] = tensor, None


def _move(func: Callable[..., Any], given: tuple[Any, ...], named: dict[str, Any]) -> list[Value]:
    if not given or not isinstance(given[0], Value):
        raise NotImplementedError("by an index that depends on the image")
    moved = func(given[0].places.clone(memory_format=torch.contiguous_format), *given[1:], **named)
    return [Value(given[0].node, places) for places in _tensors(moved)]


def _tensors(nested: Any) -> Iterator[Tensor]:
    if isinstance(nested, Tensor):
        yield nested
    elif isinstance(nested, list | tuple):
        for item in nested:
            yield from _tensors(item)
