"""Whether SGLang makes a model's shared expert one of the routed ones. It decides that for each architecture."""

from typing import NamedTuple

from kexp.engines.moe.release import Release, Sign
from kexp.models.model import Model


class FusionRule(NamedTuple):
    module: str
    """The model's module in SGLang. A release fuses if that has `sign`."""
    experts: int | None = None
    """The one count of routed experts with which it fuses."""
    with_ep: tuple[str, ...] = ()
    """The makers on whose GPUs it fuses under expert parallelism too."""
    architecture: str | None = None
    """Where several architectures share the model type, the one that fuses."""
    sign: str = "num_fused_shared_experts"


_ANY = ("nvidia", "amd")
_DEEPSEEK = FusionRule("deepseek_v2", 256, ("amd",))
RULES = {
    **dict.fromkeys(("deepseek_v3", "deepseek_v32", "glm_moe_dsa", "dots_vlm"), _DEEPSEEK),
    **dict.fromkeys(("dots3_note", "dots3_note_text"), FusionRule("dots3_common/modeling", 256)),
    "glm4_moe": FusionRule("glm4_moe", with_ep=("amd",)),
    "glm4_moe_lite": FusionRule("glm4_moe_lite"),
    **dict.fromkeys(("glm4v_moe", "glm4v_moe_text"), FusionRule("glm4v_moe")),
    **dict.fromkeys(("glm5_next", "glm5_next_text"), FusionRule("glm5_next")),
    **dict.fromkeys(("minimax_m3", "minimax_m3_vl", "minimax_m3_vl_text"), FusionRule("minimax_m3")),
    "minicpm5_moe": FusionRule("minicpm5", with_ep=("amd",)),
    "bailing_hybrid": FusionRule("bailing_moe_v3", with_ep=_ANY, architecture="BailingMoeV3ForCausalLM"),
    "qwen3_next": FusionRule("qwen3_next", with_ep=_ANY, sign="cuda_shared_expert_fusion=True|fuses_on_cuda=True"),
}
# DeepSeek's checkpoints in compressed-tensors INT4 keep the shared expert in 16 bits, and later releases notice.
_APART_IN_INT4 = Sign("srt/models/deepseek_v2.py", "is_wint4afp8_or_wint4a16_config")


def is_fused(model: Model, release: Release, vendor: str) -> bool:
    """A model that states no type is taken to fuse, since its block says that it has a lone shared expert."""
    if not model.moe or model.moe.shared_experts != 1:
        return False
    if (rule := _DEEPSEEK._replace(experts=None) if model.type is None else RULES.get(model.type)) is None:
        return False
    if rule.experts not in (None, model.moe.experts) or (model.ep > 1 and vendor not in rule.with_ep):
        return False
    if rule.architecture and model.architecture not in (None, rule.architecture):
        return False
    is_packed = model.precision == "int4" and model.quant_method == "compressed-tensors"
    if is_packed and rule.module == _DEEPSEEK.module and release.shows(_APART_IN_INT4):
        return False
    return model.type is None or release.shows(Sign(f"srt/models/{rule.module}.py", rule.sign))
