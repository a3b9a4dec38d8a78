"""The private functions of SGLang that kexp calls to run its LoRA kernels."""

from kexp.engines.source import Function, Interface

_FOLDERS = ("kernels.ops.lora.dense", "kernels.ops.gemm", "srt.lora.triton_ops")


def _places(place: str) -> tuple[str, ...]:
    return tuple(f"{folder}.{place}" for folder in _FOLDERS)


INTERFACE = Interface(
    "sglang",
    "1.0.1",
    "0.5.15",
    {
        "shrink": Function(
            _places("chunked_sgmv_shrink:chunked_sgmv_lora_shrink_forward"),
            ("x", "weights", "batch_info", "num_slices"),
        ),
        "expand": Function(
            _places("chunked_sgmv_expand:chunked_sgmv_lora_expand_forward"),
            ("x", "weights", "batch_info", "slice_offsets", "max_slice_size", "base_output"),
            ("slice_offsets_cpu",),
        ),
        **{
            f"default_{op}": Function(
                _places(f"lora_tuning_config:get_lora_{op}_config"), ("K", "R", "num_slices", "chunk_size")
            )
            for op in ("shrink", "expand")
        },
    },
    tables_beside="default_shrink",
    helpers=("srt.lora.utils",),
)
