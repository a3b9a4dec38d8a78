"""Recognises the commands of vLLM, SGLang and llama.cpp, and works out what server each would start."""

import json
import os
import re
import shutil
import subprocess
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from kexp.core.errors import InputError
from kexp.core.fields import short_name
from kexp.core.files import read_text
from kexp.engines import sglang, vllm
from kexp.engines.command_line import FLAG, CommandLine, Syntax, split_flags
from kexp.engines.plan import Lora
from kexp.models.hub import read_adapter

# The official image's entry point is `vllm serve`.
VLLM_IMAGE = re.compile(r".* run (.* )?(\S+/)?(vllm/vllm-openai|vllm-openai[:@]\S+)")
VLLM = Syntax(
    vllm.NAME,
    r"(vllm|-m vllm\.entrypoints\.cli\.main) serve|-m vllm\.entrypoints\.(openai\.)?api_server",
    aliases=(
        ("--tensor-parallel-size", "-tp"),
        ("--pipeline-parallel-size", "-pp"),
        ("--data-parallel-size", "-dp"),
        ("--prefill-context-parallel-size", "-pcp"),
        ("--decode-context-parallel-size", "-dcp"),
        ("--enable-expert-parallel", "-ep"),
        ("--nnodes", "-n"),
        ("--quantization", "-q"),
        ("--gpu-memory-utilization", "--device-memory-utilization"),
        ("--api-server-count", "-asc"),
        ("--attention-config", "-ac"),
        ("--compilation-config", "-cc"),
        ("--speculative-config", "-sc"),
    ),
    abbreviates=True,
    whole_flags=(
        *("--async-scheduling", "--chat-template", "--config", "--data-parallel-size", "--enable-lora", "--grpc"),
        *("--headless", "--kv-cache-dtype", "--kv-cache-metrics", "--long-prefill-token-threshold", "--model"),
        *("--numa-bind", "--quantization", "--reasoning-parser", "--tokenizer", "--watermark"),
        "--disable-lora",
    ),
    lists=("--api-key", "--served-model-name", "--lora-modules", "--lora-target-modules", "--cudagraph-capture-sizes"),
    reads_config=True,
    has_negation=lambda flag: flag not in ("--headless", "--grpc", "--disable-log-stats", "--aggregate-engine-logging"),
)
SGLANG = Syntax(
    sglang.NAME,
    r"sglang serve|-m sglang\.launch_server",
    aliases=(
        ("--model-path", "--model"),
        ("--tp-size", "--tensor-parallel-size"),
        ("--pp-size", "--pipeline-parallel-size"),
        ("--dp-size", "--data-parallel-size"),
        ("--ep-size", "--expert-parallel-size", "--ep"),
        ("--attn-dp-size", "--attention-data-parallel-size"),
        ("--moe-dp-size", "--moe-data-parallel-size"),
        ("--max-device-loras", "--max-loras-per-batch"),
        ("--speculative-draft-model-path", "--speculative-draft-model"),
    ),
    abbreviates=True,
    whole_flags=(
        *("--cuda-graph-persistence", "--device", "--dllm-algorithm", "--enable-cuda-graph", "--enable-dp-attention"),
        *("--enable-linear-replayssm", "--enable-lora", "--enable-metrics", "--enable-torch-compile", "--ep"),
        *("--export-metrics-to-file", "--hicache-storage-backend", "--kv-canary", "--log-level", "--log-requests"),
        *("--max-running-requests", "--model", "--prefill-decode-interval", "--quantization", "--sidecar"),
        *("--radix-eviction-policy", "--speculative-adaptive", "--speculative-draft-model", "--ssl-keyfile"),
        "--disable-cuda-graph",
    ),
    lists=("--lora-paths", "--lora-target-modules"),
    reads_config=True,
)
_LLAMA_FLAGS = {  # each flag's variable, and then its other spellings
    "--model": ("LLAMA_ARG_MODEL", "-m"),
    "--hf-repo": ("LLAMA_ARG_HF_REPO", "-hf", "-hfr"),
    "--model-url": ("LLAMA_ARG_MODEL_URL", "-mu"),
    "--host": ("LLAMA_ARG_HOST",),
    "--port": ("LLAMA_ARG_PORT",),
    "--api-key": ("LLAMA_API_KEY",),
    "--api-prefix": ("LLAMA_ARG_API_PREFIX",),
    "--ssl-key-file": ("LLAMA_ARG_SSL_KEY_FILE",),
    "--ssl-cert-file": ("LLAMA_ARG_SSL_CERT_FILE",),
    "--cache-prompt": ("LLAMA_ARG_CACHE_PROMPT",),
    "--flash-attn": ("LLAMA_ARG_FLASH_ATTN", "-fa"),
    "--batch-size": ("LLAMA_ARG_BATCH", "-b"),
    "--ubatch-size": ("LLAMA_ARG_UBATCH", "-ub"),
    "--parallel": ("LLAMA_ARG_N_PARALLEL", "-np"),
    "--ctx-size": ("LLAMA_ARG_CTX_SIZE", "-c"),
    "--cache-type-k": ("LLAMA_ARG_CACHE_TYPE_K", "-ctk"),
    "--cache-type-v": ("LLAMA_ARG_CACHE_TYPE_V", "-ctv"),
    "--threads": ("LLAMA_ARG_THREADS", "-t"),
    "--gpu-layers": ("LLAMA_ARG_N_GPU_LAYERS", "-ngl", "--n-gpu-layers"),
}
LLAMACPP = Syntax(
    "llamacpp",
    r"llama-server",
    aliases=tuple((flag, *names[1:]) for flag, names in _LLAMA_FLAGS.items()),
    variables={flag: names[0] for flag, names in _LLAMA_FLAGS.items()},
)

ASSIGNMENT = re.compile(r"[A-Za-z_]\w*=.*", re.DOTALL)
REMOTE = ("docker", "podman", "nerdctl", "kubectl", "ssh", "srun", "sbatch")
LOOPBACK = "127.0.0.1"
# With any of these, a server does not answer plain HTTP at the root of its port.
OTHER_ADDRESSES = ("--uds", "--api-prefix", "--ssl-keyfile", "--ssl-certfile", "--ssl-key-file", "--ssl-cert-file")
# vLLM's flags that take no value, so that a word after one of them is the model.
VLLM_SWITCH = re.compile(r"--(no|enable|disable|trust|enforce|skip|async|fully|language)[-_].*|-ep|-O\d")
DEEP_EP = ("deepep", "mooncake", "mori", "nixl")  # with these back ends, SGLang's ep is its tp
FIND_PACKAGE = "import importlib.util, sys; del sys.path[:{skipped}]; print(importlib.util.find_spec({name!r}).origin)"
TIMEOUT_S = 60


@dataclass(frozen=True)
class ServerSettings:
    """What a command says of the model that its server loads. None means the checkpoint's or the engine's own."""

    model: str
    revision: str | None = None
    overrides: Mapping[str, Any] = field(default_factory=dict)
    """Fields that replace those of the model's config.json."""
    tp: int = 1
    attention_tp: int = 1
    expert_ranks: int = 1
    """The ranks that share the experts. With data parallelism, vLLM has more of those than `tp`."""
    ep: int = 1
    """Into how many sets those ranks divide the experts. Each expert's width is divided among the rest."""
    dtype: str | None = None
    quantization: str | None = None
    fuses_shared_experts: bool = True
    lora: Lora | None = None
    adapters: Mapping[str, str] = field(default_factory=dict)
    """The path of each adapter that the server loads as it starts, by name."""


def read_command(words: Sequence[str], variables: Mapping[str, str] | None = None) -> CommandLine:
    """Reads any server's command, with any `env` and `NAME=value` before it. An unknown server has no `engine`."""
    words, variables = list(words), dict(variables or {})
    while len(words) > 1 and (ASSIGNMENT.fullmatch(words[0]) or (words[0] == "env" and not FLAG.fullmatch(words[1]))):
        name, is_assignment, value = words.pop(0).partition("=")
        if is_assignment:
            variables[name] = value
    names = [word.rpartition("/")[2] for word in words]
    for end in range(1, len(words) + 1):
        for syntax in (VLLM, SGLANG, LLAMACPP):
            if re.search(rf"(?:^| )(?:{syntax.launcher})$", " ".join(names[:end])) and " " not in names[end - 1]:
                return CommandLine(syntax, tuple(words[:end]), tuple(words[end:]), variables)
    for end in range(1, len(words) + 1):
        if VLLM_IMAGE.fullmatch(start := " ".join(words[:end])) and "--entrypoint" not in start:
            return CommandLine(VLLM, tuple(words[:end]), tuple(words[end:]), variables)
    return CommandLine(Syntax(), tuple(words[:1]), tuple(words[1:]), variables)


def for_capture(words: Sequence[str]) -> tuple[list[str], tuple[str, ...]]:
    """Returns a command under which a capture sees a server's real launches, and the functions in which it warms up.

    vLLM decodes only by replaying CUDA graphs, whose launches it has made on dummy batches. Any other command is kept.
    """
    if (line := read_command(words)).syntax is not VLLM:
        return list(words), ()
    eager = [] if line.switch("--enforce-eager") else ["--enforce-eager"]
    return [*words, *eager], ("determine_available_memory", "compile_or_warm_up_model")


def gpu_count(line: CommandLine) -> int | None:
    """Returns how many GPUs the server takes, or None if kexp cannot tell."""
    if line.syntax not in (VLLM, SGLANG):
        return None
    count = (line.integer("--tensor-parallel-size") or 1) * (line.integer("--pipeline-parallel-size") or 1)
    if line.syntax is VLLM:
        count *= line.integer("--prefill-context-parallel-size") or 1
    return count if line.switch("--enable-dp-attention") else count * (line.integer("--data-parallel-size") or 1)


def on_loopback(line: CommandLine, port: str) -> CommandLine:
    """Returns the line with the only address at which kexp starts a server."""
    for flag in OTHER_ADDRESSES:
        line = line.without(flag)
    return line.with_flags("--host", LOOPBACK, "--port", port)


def other_address(line: CommandLine) -> list[str]:
    """Lists the flags that `on_loopback` would replace or remove."""
    given = {flag: line.value(flag) for flag in ("--host", "--port", *OTHER_ADDRESSES)}
    return [f"{flag} {value}" for flag, value in given.items() if value not in (None, LOOPBACK, "{port}")]


def require_startable(line: CommandLine) -> None:
    """Raises unless kexp could start this server on this machine, and send it requests."""
    if wrapper := next((word for word in line.launcher[:-1] if Path(word).name in REMOTE), None):
        raise InputError(
            f"kexp starts the server itself, on this machine's loopback, and cannot do that through {wrapper}. "
            "Run kexp where the server runs, and give it the server's own command."
        )
    if (line.integer("--nnodes") or 1) > 1:
        raise InputError("kexp starts servers on one machine, and this one spans several. --plan works for it.")
    if flag := next(filter(line.switch, ("--headless", "--grpc", "--grpc-mode")), None):
        raise InputError(f"with {flag} the server has no HTTP API, through which kexp measures it")


def api_key(line: CommandLine) -> str | None:
    """Returns a key that the server accepts, or a reference to one."""
    if line.syntax is LLAMACPP:  # it takes several, as one word or as a file's lines
        listed = line.value("--api-key-file")
        keys = (line.value("--api-key") or "").split(",") + (read_text(Path(listed)).split() if listed else [])
        return next(filter(None, keys), None)
    return line.value("--api-key")


def installed_source(line: CommandLine) -> Path | None:
    """Returns the engine's package as the command's own Python finds it, or None if the engine is not installed."""
    is_module = "-m" in line.launcher
    words = line.launcher[: line.launcher.index("-m")] if is_module else line.launcher[:-1]
    program = shutil.which(next(word for word in reversed(words) if word[:1] != "-"), path=line.variable("PATH"))
    python = program if is_module or not program else _python_of(Path(program), line.variable("PATH"))
    if not python:
        return None
    # A script's Python does not look in the working directory, as `-c` and `-m` do. Nothing of the engine is imported.
    code = FIND_PACKAGE.format(skipped=int(not is_module), name=line.syntax.engine)
    environment = os.environ | dict(line.variables) | {"PYTHONSAFEPATH": ""}
    found = subprocess.run([python, "-c", code], env=environment, capture_output=True, text=True, timeout=TIMEOUT_S)
    origin = Path(found.stdout.strip().rpartition("\n")[2])
    return origin.absolute().parent if origin.name == "__init__.py" else None


def _python_of(script: Path, search_path: str | None) -> str | None:
    """Returns the interpreter in a script's first line. A shell script's is the one beside it, or else on the path."""
    with script.open("rb") as file:
        named = re.match(rb"#!.*?([^\s!]*python[\d.]*)(?:\s|$)", file.readline(4096))
    candidates = [named[1].decode()] if named else [str(script.resolve().with_name("python")), "python3"]
    return next(filter(None, (shutil.which(one, path=search_path) for one in candidates)), None)


def read_settings(line: CommandLine) -> ServerSettings:
    if line.syntax is LLAMACPP:
        return ServerSettings(_model(line, "--model", "--hf-repo", "--model-url"))
    settings = _vllm_settings(line) if line.syntax is VLLM else _sglang_settings(line)
    dtype, quantization = line.value("--dtype"), line.value("--quantization")
    dtype = None if dtype in (None, "auto") else short_name(dtype)
    quantization = None if quantization in ("None", "unquant") else quantization
    return replace(settings, revision=line.value("--revision"), dtype=dtype, quantization=quantization)


def _vllm_settings(line: CommandLine) -> ServerSettings:
    tp = line.integer("--tensor-parallel-size") or 1
    ranks = tp * (line.integer("--data-parallel-size") or 1) * (line.integer("--prefill-context-parallel-size") or 1)
    lora = Lora(
        line.integer("--max-lora-rank") or vllm.DEFAULT_LORA[0],
        line.integer("--max-loras") or vllm.DEFAULT_LORA[1],
        line.values("--lora-target-modules") or (),
        bool(line.switch("--fully-sharded-loras")),
        line.integer("--max-expert-lora-rank"),
    )
    return ServerSettings(
        line.value("--hf-config-path") or _model(line, "--model"),
        overrides=line.mapping("--hf-overrides"),
        tp=tp,
        attention_tp=tp,
        expert_ranks=ranks,
        ep=ranks if line.switch("--enable-expert-parallel") else 1,
        lora=lora if line.switch("--enable-lora") else None,
        adapters=_adapters(line.values("--lora-modules") or ()),
    )


def _sglang_settings(line: CommandLine) -> ServerSettings:
    tp, adapters = line.integer("--tp-size") or 1, _adapters(line.values("--lora-paths") or ())
    attention_dp = line.integer("--dp-size" if line.switch("--enable-dp-attention") else "--attn-dp-size") or 1
    lora = None
    if adapters or line.switch("--enable-lora"):
        rank, targets = line.integer("--max-lora-rank"), line.values("--lora-target-modules") or ()
        if adapters and not (rank and targets):  # SGLang takes both from the adapters
            found = list(map(read_adapter, adapters.values()))
            rank = rank or max(adapter.rank for adapter in found)
            named = (module for adapter in found for module in adapter.targets or ("all",))
            targets = targets or tuple(dict.fromkeys(named))
        count = line.integer("--max-device-loras") or sglang.DEFAULT_LORA[1]
        lora = Lora(rank or sglang.DEFAULT_LORA[0], count, () if "all" in targets else targets)
    return ServerSettings(
        _model(line, "--model-path"),
        overrides=line.mapping("--json-model-override-args"),
        tp=tp,
        attention_tp=max(1, tp // attention_dp),
        expert_ranks=max(1, tp // (line.integer("--moe-dp-size") or 1)),
        ep=tp if (line.value("--moe-a2a-backend") or "").startswith(DEEP_EP) else line.integer("--ep-size") or 1,
        fuses_shared_experts=not line.switch("--disable-shared-experts-fusion"),
        lora=lora,
        adapters=adapters,
    )


def _model(line: CommandLine, *flags: str) -> str:
    if line.flags and not FLAG.fullmatch(line.flags[0]):
        return line.flags[0]
    if named := next(filter(None, map(line.value, flags)), None):
        return named
    for argument in split_flags(line.flags) if line.syntax is VLLM else ():  # its model may follow some flags
        taken = 0 if VLLM_SWITCH.fullmatch(argument.spelling) else 1
        if len(argument.values) == taken + 1 and not any(VLLM.names(argument.spelling, one) for one in VLLM.lists):
            return argument.values[-1]
    advice = "Put it right after `serve`" if line.launcher[-1] == "serve" else f"Give it as {flags[0]}"
    raise InputError(f"kexp finds no model in the server's command. {advice}.")


def _adapters(specifications: Sequence[str]) -> dict[str, str]:
    """Reads adapters that are each given as `name=path`, as a path alone, or as JSON."""
    adapters = {}
    for text in specifications:
        name, _, path = text.partition("=")
        with suppress(ValueError, KeyError, AttributeError):
            fields = {key.removeprefix("lora_"): value for key, value in json.loads(text).items()}
            name, path = fields["name"], fields["path"]
        adapters[name] = path or name
    return adapters
