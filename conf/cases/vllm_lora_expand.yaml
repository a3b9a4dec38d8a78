defaults: [vllm_lora_shrink]
