import pytest
import torch

from kexp.kernels import matmul


@pytest.mark.parametrize(("M", "N", "K"), [(1, 32, 32), (70, 50, 90)])
@pytest.mark.parametrize("band", [1, 3])
def test_matches_the_reference(device, M, N, K, band):
    torch.manual_seed(0)
    arguments = matmul.inputs(matmul.shared(device, "fp16", N, K), M, K)
    result = matmul.run(*arguments, BLOCK_M=16, BLOCK_N=32, BLOCK_K=32, GROUP_M=band, num_warps=4, num_stages=2)
    torch.testing.assert_close(result.float(), matmul.reference(*arguments), atol=2e-3, rtol=2e-3)
    torch.testing.assert_close(result, matmul.baseline(*arguments), atol=4e-3, rtol=4e-3)
