# Every key of `kexp run`, with its default. docs/reference/experiments.md explains them.
defaults:
  - _self_
  - hardware: auto
  - strategy: guided
  - engine: none
  - model: none
  - kernel: none
  - optional space: ${kernel}
  - optional cases: ${kernel}
  - experiment: null
  - override hydra/hydra_logging: none
  - override hydra/job_logging: none

seed: 0
budget: {configs: null, seconds: null}
incumbent: null
warm_start: null
retime: null
replay: null
derived_space: {knobs: {}, gaps: false}

workload: null
objective: null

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

check: {rtol: null, atol: null, compare: null, stress: null, prompts: 96, seconds: 30, max_len: null, task: null}
timing: {cache: cold, warmup_rounds: 0, rounds: null, max_rounds: 16, max_starts: 4, clear_gain: 1.5, repeats: 1, average: median, clock_mhz: null}
timeout: {compile_s: 120, derived_compile_s: 10, run_s: 30, start_s: 600}
compile: {workers: null}

lookup: {}
out: null
fresh: false
dry_run: false
parallel: 1
tracking: {enabled: true}

# A job's files are in its run folder, so Hydra needs no folders of its own.
hydra:
  output_subdir: null
  job: {chdir: false}
  sweep: {subdir: .}
