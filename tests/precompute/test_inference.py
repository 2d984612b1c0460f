"""A batch that is dealt out to a CPU's cores comes back as from one call."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

pytest.importorskip("torch")

import torch

from cbm_jax.precompute.inference import infer


@pytest.mark.parametrize("count", [1, 8, 19])
def test_outputs_keep_their_order_and_pytorch_its_threads(count):
    pictures, layer = torch.randn(count, 3), torch.nn.Linear(3, 2)
    before = torch.get_num_threads()
    torch.set_num_threads(3)
    try:
        mapped, doubled = infer(lambda x: (layer(x), 2 * x), list(pictures), torch.device("cpu"))
        with ThreadPoolExecutor() as later:
            assert torch.get_num_threads() == later.submit(torch.get_num_threads).result() == 3
    finally:
        torch.set_num_threads(before)
    np.testing.assert_allclose(mapped, layer(pictures).detach(), atol=1e-6)
    np.testing.assert_array_equal(doubled, 2 * pictures)
