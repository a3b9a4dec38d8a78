defaults: [sglang_lora_shrink]
