# kexp run experiment=serving engine=vllm model.config=path/to/model
engine: transformers
workload: {samples: 128, input_len: 1280, shared_prefix: 1024, output_len: 64}
cases: {concurrency: [8, 32]}
