defaults: [vllm_dense]
