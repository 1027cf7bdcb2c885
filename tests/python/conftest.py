import os

import pytest


def _require_gpu():
    import torch

    if torch.cuda.is_available():
        return
    if os.environ.get("MATMUX_REQUIRE_GPU") == "1":
        pytest.fail("MATMUX_REQUIRE_GPU is set, but PyTorch finds no GPU")
    pytest.skip("needs a GPU")


@pytest.fixture(params=["cpu", "cuda"])
def device(request):
    import torch

    if request.param == "cuda":
        _require_gpu()
    torch.manual_seed(0)
    return request.param


@pytest.fixture
def gpu():
    import torch

    _require_gpu()
    torch.manual_seed(0)
    return "cuda"
