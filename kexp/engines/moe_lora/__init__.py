"""vLLM's four LoRA files for expert layers, which are tuned together. lora/ reads and checks them."""
