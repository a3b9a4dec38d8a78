"""A small Llama, trained on random tokens with Liger's kernels. It has no line for kexp, and needs liger-kernel.

python liger_llama.py [--hidden 1024] [--tokens 2048] [--steps 3]
"""

import argparse

import torch
from liger_kernel.transformers import apply_liger_kernel_to_llama
from transformers import LlamaConfig, LlamaForCausalLM

parser = argparse.ArgumentParser()
for flag, default in (("--hidden", 1024), ("--tokens", 2048), ("--steps", 3)):
    parser.add_argument(flag, type=int, default=default)
options = parser.parse_args()
device, dtype = ("cuda", torch.bfloat16) if torch.cuda.is_available() else ("cpu", torch.float32)

torch.manual_seed(0)
apply_liger_kernel_to_llama()
sizes = {"hidden_size": options.hidden, "intermediate_size": 4 * options.hidden, "vocab_size": 8 * options.hidden}
model = LlamaForCausalLM(LlamaConfig(**sizes, num_hidden_layers=2, num_attention_heads=8)).to(device, dtype)
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
tokens = torch.randint(sizes["vocab_size"], (1, options.tokens), device=device)
for _ in range(options.steps):
    loss = model(tokens, labels=tokens).loss
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    print(f"loss {loss.item():.3f}")
