seed: 0
budget:
  configs: null
  seconds: null
incumbent: null
warm_start: null
retime: null
replay: null
workload:
  samples: 4
  input_len: 12
  output_len: 4
  warmup: 0
objective:
  limits:
  - ttft_p99_ms < 150
profile: null
deployment:
  gpus: null
  nodes: null
  manifest: null
  order: null
  precisions: []
  kv_tokens: null
  lora: false
  stripped: false
  allow_low_memory: false
  force: false
check:
  rtol: null
  atol: null
timing:
  cache: cold
  warmup_rounds: 0
  rounds: null
  repeats: 1
  average: median
  clock_mhz: null
timeout:
  compile_s: 120
  run_s: 30
  start_s: 600
compile:
  workers: null
lookup: {}
out: serving
fresh: false
dry_run: false
parallel: 1
tracking:
  enabled: false
hardware:
  name: cpu
  capability: 90
  shared_memory: 232448
  sms: 132
  memory_gb: 80
strategy:
  name: guided
engine:
  name: paced
  command:
  - python3
  - paced_server.py
  - '{port}'
  env:
    PROMPTS: prompts
  knobs:
    mode:
      flag: --mode
model: {}
kernel: {}
space:
  knobs:
    mode:
    - slow
    - fast
    - refuse
cases:
  concurrency: 2
