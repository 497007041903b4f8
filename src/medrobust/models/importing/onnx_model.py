"""An ONNX file as an nn.Module, checked against onnxruntime as it loads."""

import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from medrobust.data.images.formats import read_bytes
from medrobust.errors import InputError

_TYPES = {"tensor(float)": (np.float32, torch.float32), "tensor(double)": (np.float64, torch.float64)}


class OnnxModel(nn.Module):
    """Takes a batch of any size, (N, *input_shape), and returns (N, outputs)."""

    def __init__(self, path: Path) -> None:
        import onnx
        import onnxruntime

        super().__init__()
        self._path = path
        read_bytes(path)  # for the message, if it cannot be read
        try:
            proto = onnx.load(path)
            options = onnxruntime.SessionOptions()
            options.log_severity_level, options.intra_op_num_threads = 4, 1
            session = onnxruntime.InferenceSession(proto.SerializeToString(), options, ["CPUExecutionProvider"])
        except Exception as error:  # protobuf, onnx and onnxruntime each have their own errors
            raise InputError(f"{path} is not a valid ONNX model: {_brief(error)}") from error

        inputs, outputs = session.get_inputs(), session.get_outputs()
        if len(inputs) != 1 or len(outputs) != 1 or inputs[0].type not in _TYPES:
            raise InputError(f"{path} must have one input, of float32 or float64, and one output.")
        first, *rest = inputs[0].shape or [1]
        if not all(isinstance(side, int) and side > 0 for side in rest):
            raise InputError(f"{path} must have a fixed input size apart from the batch, not {inputs[0].shape}.")
        self.numpy_type, self.dtype = _TYPES[inputs[0].type]
        # A session cannot be copied, and `deepcopy` shares a function.
        self._runtime: Callable[[Any], Any] = lambda image: session.run(None, {inputs[0].name: image})[0]
        self._shape = (first if isinstance(first, int) and first > 0 else 1, *rest)
        self.input_shape = shape = self._shape[1:] if rest and self._shape[0] == 1 else self._shape
        self._is_channels_last = len(shape) == 3 and shape[2] in (1, 3) and shape[0] == shape[1] > 3

        probes = torch.rand(3, *self.input_shape, generator=torch.Generator().manual_seed(0), dtype=self.dtype)
        try:
            expected = torch.from_numpy(np.stack([self.reference(probe.numpy()) for probe in probes]))
            with warnings.catch_warnings(action="ignore"):
                self.network = _convert(proto)
            self.outputs, self._takes_batches = expected.shape[1], self.input_shape != self._shape
            # Many files fix the batch at one, in their shapes or in a Reshape. Those run image by image.
            try:
                self._takes_batches = self._takes_batches and _close(self(probes), expected)
            except RuntimeError:
                self._takes_batches = False
            agrees = self._takes_batches or _close(self(probes), expected)
        except Exception as error:
            raise InputError(f"{path} cannot be converted to PyTorch: {_brief(error)}") from error
        if not agrees:
            raise InputError(f"{path} cannot be converted to PyTorch: the result disagrees with onnxruntime.")

    @property
    def channels(self) -> int:
        return self._image_shape()[0]

    @property
    def size(self) -> int:
        return self._image_shape()[1]

    def _image_shape(self) -> tuple[int, ...]:
        """Channels first."""
        shape = (self.input_shape[2], *self.input_shape[:2]) if self._is_channels_last else self.input_shape
        if len(shape) != 3 or shape[0] not in (1, 3) or shape[1] != shape[2]:
            wanted = "square images as (N, 1 or 3, H, W) or channels last"
            raise InputError(f"{self._path} must take {wanted}, not {self._shape}.")
        return shape

    def forward(self, x: Tensor) -> Tensor:
        if self._is_channels_last and x.shape[1:] == self._image_shape():
            x = x.permute(0, 2, 3, 1)
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Using a non-tuple sequence")  # how onnx2pytorch slices
            if self._takes_batches:
                return self.network(x).reshape(len(x), -1)  # type: ignore[no-any-return]
            return torch.cat([self.network(image.reshape(self._shape)).reshape(1, -1) for image in x.unbind()])

    def reference(self, image: NDArray[Any]) -> NDArray[Any]:
        """onnxruntime's flat output for one input."""
        return np.asarray(self._runtime(image.astype(self.numpy_type).reshape(self._shape))).reshape(-1)


def _close(found: Tensor, expected: Tensor) -> bool:
    tolerance = 1e-4 * float(expected.abs().max()) + 1e-6
    return found.shape == expected.shape and torch.allclose(found.detach(), expected.to(found.dtype), 0, tolerance)


def _brief(error: Exception) -> str:
    return " ".join(str(error).split())[:300] or type(error).__name__


def _convert(proto: Any) -> nn.Module:
    """Convert with onnx2pytorch, working round two of its faults."""
    import onnx
    from onnx2pytorch import ConvertModel

    # It takes a stored matrix for the right-hand factor, whichever side it is on.
    graph = proto.graph
    stored = {tensor.name: tensor for tensor in graph.initializer}
    for number, node in reversed(list(enumerate(graph.node))):
        if node.op_type == "MatMul" and node.input[0] in stored:
            matrix, node.input[0] = stored[node.input[0]], f"{node.output[0]}.left"
            graph.node.insert(number, onnx.helper.make_node("Constant", [], [node.input[0]], value=matrix))
    network: nn.Module = ConvertModel(proto)

    # Its max pooling works out indices that nothing reads.
    for name, layer in list(network.named_children()):
        *pad, pool = layer if isinstance(layer, nn.Sequential) else [layer]
        if isinstance(pool, nn.MaxPool2d):
            setattr(network, name, _MaxPool(pool, *pad))
    return network.eval()


class _MaxPool(nn.Module):
    def __init__(self, pool: nn.MaxPool2d, pad: nn.Module | None = None) -> None:
        super().__init__()
        pool.return_indices = False
        # Repeating the edge gives the same maxima as a border of minus infinity, and can be bounded.
        self.pool, self.pad = pool, nn.ReplicationPad2d(pad.padding) if isinstance(pad, nn.ConstantPad2d) else pad

    def forward(self, x: Tensor) -> Tensor:
        return self.pool(x if self.pad is None else self.pad(x))  # type: ignore[no-any-return]
