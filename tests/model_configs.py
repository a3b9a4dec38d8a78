"""The fields that matter in some recent models' configs. Each has a look-alike field or a rule of its own."""

from helpers import write_json

BLOCK_FP8 = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}
LATENT = {"kv_lora_rank": 512, "q_lora_rank": 1536, "qk_rope_head_dim": 64, "qk_nope_head_dim": 128}


def compressed(activations, **weights):
    group = {"targets": ["Linear"], "weights": {"num_bits": 8, **weights}, "input_activations": activations}
    return {"quant_method": "compressed-tensors", "config_groups": {"group_0": group}}


def config(model_type, hidden_size, heads, topk, **fields):
    sizes = {"hidden_size": hidden_size, "num_attention_heads": heads, "num_experts_per_tok": topk}
    return {"model_type": model_type, "torch_dtype": "bfloat16", **sizes, **fields}


# fmt: off
CONFIGS = {
    "minimax_m3": {
        "quantization_config": BLOCK_FP8,
        "text_config": config(
            "minimax_m3_vl_text", 6144, 64, 4, num_local_experts=128, n_shared_experts=1,
            intermediate_size=3072, dense_intermediate_size=12288, shared_intermediate_size=3072,
        ),
    },
    "bailing_v3": config(
        "bailing_hybrid", 2560, 16, 8, architectures=["BailingMoeV3ForCausalLM"],
        num_experts=512, num_shared_experts=1, intermediate_size=6144, moe_intermediate_size=768,
    ),
    "glm53": {
        "quantization_config": BLOCK_FP8,
        "text_config": config(
            "glm5_next_text", 4096, 64, 8, n_routed_experts=288, n_shared_experts=1, moe_intermediate_size=2048,
            **LATENT | {"qk_rope_head_dim": 0},
        ),
    },
    "longcat": config(
        "longcat_flash", 6144, 64, 12, n_routed_experts=512, zero_expert_num=256, ffn_hidden_size=12288,
        expert_ffn_hidden_size=2048, num_layers=28, vocab_size=131072, **LATENT,
    ),
    "deepseek_v4": config(
        "deepseek_v4", 4096, 64, 6, n_routed_experts=256, n_shared_experts=1, moe_intermediate_size=2048,
        num_hidden_layers=43, vocab_size=129280, num_key_value_heads=1, head_dim=512,
        expert_dtype="fp4", quantization_config=BLOCK_FP8,
    ),
    "mistral_large3": {
        "dim": 7168, "n_heads": 128, "hidden_dim": 16384, **LATENT,
        "moe": {"num_experts": 128, "num_experts_per_tok": 4, "expert_hidden_dim": 4096, "num_shared_experts": 1},
    },
    "ernie45_vl": config(
        "ernie4_5_moe_vl", 2560, 20, 6, moe_num_experts=[64, 64], moe_intermediate_size=[1536, 512],
        intermediate_size=12288, moe_num_shared_experts=2,
    ),
    "qwen15": config(
        "qwen2_moe", 2048, 16, 4, num_experts=60, moe_intermediate_size=1408, shared_expert_intermediate_size=5632
    ),
    "glm45_channel": config(
        "glm4_moe", 5120, 96, 8, n_routed_experts=160, n_shared_experts=1, moe_intermediate_size=1536,
        quantization_config=compressed({"num_bits": 8, "dynamic": True}, type="float", strategy="channel"),
    ),
    "qwen35_awq": {
        "quantization_config": {"quant_method": "awq", "bits": 4, "group_size": 128, "zero_point": True},
        "text_config": config(
            "qwen3_5_moe_text", 2048, 16, 8, num_experts=256, moe_intermediate_size=512,
            shared_expert_intermediate_size=512,
        ),
    },
}
# fmt: on


def write_config(name, **changes):
    return write_json(f"{name}.json", **CONFIGS[name] | changes)
