"""Writes a gated-delta hybrid with seeded random weights, for `pinned_server.py`. It needs transformers.

python benchmarks/random_hybrid.py DIR [--tokenizer MODEL] [--hidden 2048]

It has eight layers with Qwen3-Next's mixers. A server's own dummy weights are so small that its answers hardly depend
on its kernels. These keep each layer's output as large as its input, so that a wrong kernel changes the answers.
"""

import argparse

import torch
from transformers import AutoTokenizer, Qwen3NextConfig, Qwen3NextForCausalLM

LAYERS = 8
LOGIT_SCALE = 4  # the best token then leads about as it does in a trained model


def hybrid(hidden: int, vocabulary: int) -> Qwen3NextForCausalLM:
    # vLLM wants one layer of experts. All of them take every token, so that no rounding can change a route.
    experts = {"num_experts": 4, "num_experts_per_tok": 4, "decoder_sparse_step": LAYERS}
    heads = {"num_attention_heads": hidden // 128, "linear_num_key_heads": hidden // 128}
    config = Qwen3NextConfig(
        vocab_size=vocabulary,
        hidden_size=hidden,
        intermediate_size=2 * hidden,
        num_hidden_layers=LAYERS,
        linear_num_value_heads=hidden // 64,
        max_position_embeddings=8192,
        initializer_range=hidden**-0.5,
        **heads,
        **experts,
    )
    torch.manual_seed(0)
    model = Qwen3NextForCausalLM(config).requires_grad_(False)
    model.model.embed_tokens.weight.normal_()
    model.lm_head.weight.mul_(LOGIT_SCALE)
    for name, weight in model.named_parameters():
        if name.endswith("dt_bias"):
            weight.uniform_(-8, -4)  # a state then lasts for tens to hundreds of tokens, and so crosses chunks
        elif name.endswith("conv1d.weight"):
            weight.normal_(std=0.5)
    return model.to(torch.bfloat16)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("folder")
    parser.add_argument("--tokenizer", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--hidden", type=int, default=2048)
    options = parser.parse_args()
    tokenizer = AutoTokenizer.from_pretrained(options.tokenizer)
    hybrid(options.hidden, len(tokenizer)).save_pretrained(options.folder)
    tokenizer.save_pretrained(options.folder)
