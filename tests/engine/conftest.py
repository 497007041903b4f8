import pytest
import torch


@pytest.fixture
def has_real_gpu():
    """A simulated one runs the same code, but has no streams, graphs or memory of its own."""
    try:
        return torch.cuda.mem_get_info()[1] > 0
    except RuntimeError:
        return False
