"""vLLM's LoRA tables. This folder reads and checks all of them, and tunes those of linear layers.

moe_lora/ tunes the four files for experts, and csgmv/ has SGLang's LoRA.
"""
