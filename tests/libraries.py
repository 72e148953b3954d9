"""Moves NumPy arrays into each library that the array API takes, and results back."""

import ml_dtypes
import numpy as np
import pytest

BFLOAT16 = np.dtype(ml_dtypes.bfloat16)


class Numpy:
    def put(self, array):
        return np.array(array)

    def get(self, result):
        assert isinstance(result, np.ndarray | np.generic)
        return np.asarray(result)


class Cupy:
    def __init__(self):
        self.module = pytest.importorskip("cupy")

    def put(self, array):
        return self.module.asarray(np.asarray(array))

    def get(self, result):
        assert isinstance(result, self.module.ndarray)
        return result.get()


class Torch:
    def __init__(self, device):
        self.module, self.device = pytest.importorskip("torch"), device
        if device == "cuda" and not self.module.cuda.is_available():
            pytest.skip("needs a CUDA build of PyTorch")

    def put(self, array):
        torch, array = self.module, np.array(array)
        if array.dtype == BFLOAT16:
            return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16).to(self.device)
        return torch.from_numpy(array).to(self.device)

    def get(self, result):
        torch = self.module
        assert isinstance(result, torch.Tensor)
        assert result.device.type == self.device
        result = result.detach().cpu()
        return result.view(torch.int16).numpy().view(BFLOAT16) if result.dtype is torch.bfloat16 else result.numpy()


_MAKERS = {"numpy": Numpy, "cupy": Cupy, "torch-cpu": lambda: Torch("cpu"), "torch-cuda": lambda: Torch("cuda")}
_MARKS = {"cupy": pytest.mark.cuda, "torch-cuda": pytest.mark.cuda_tensors}


def _marked(names):
    return [pytest.param(name, marks=_MARKS.get(name, ())) for name in names]


def only(*names):
    """Runs a test that takes `library` with these alone."""
    return pytest.mark.parametrize("library", _marked(names), indirect=True)


def library_fixture():
    @pytest.fixture(params=_marked(_MAKERS))
    def fixture(request):
        return _MAKERS[request.param]()

    return fixture
