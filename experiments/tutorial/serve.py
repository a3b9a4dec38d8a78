"""The softmax in production: pinned to the table that `kexp run softmax.yaml` wrote."""

import torch
from softmax import run, softmax_kernel

import kexp

kexp.pin(softmax_kernel, "outputs/softmax/table.json")

x = torch.randn(24, 300, dtype=torch.float16, device="cuda" if torch.cuda.is_available() else "cpu")
torch.testing.assert_close(run(x), x.softmax(dim=1))
print(kexp.load_table("outputs/softmax/table.json").lookup(rows=24, cols=300))
