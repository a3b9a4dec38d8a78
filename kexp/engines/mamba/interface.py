"""The private functions of vLLM that kexp calls to run its Mamba state update."""

from kexp.engines.source import Function, Interface

_MODULE = "model_executor.layers.mamba.ops.mamba_ssm"

INTERFACE = Interface(
    "vllm",
    "0.35.0",
    "0.24",
    {
        "launch": Function(
            (f"{_MODULE}:selective_state_update",),
            (
                *("state", "x", "dt", "A", "B", "C", "D", "dt_bias", "dt_softplus", "out"),
                *("state_batch_indices", "dst_state_batch_indices"),
            ),
        ),
        "default": Function((f"{_MODULE}:_get_default_ssm_launch_config",), ("dstate", "is_blackwell")),
    },
    tables_beside="default",
)
