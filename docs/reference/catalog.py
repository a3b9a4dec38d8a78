"""Prints the catalog, the manual's page that lists what conf/ ships. `make docs` writes it."""

from collections.abc import Iterable, Iterator
from typing import Any

from kexp.config.groups import ConfigGroups

GROUPS = ConfigGroups()
NOT_SETTINGS = ("name", "source", "needs", "choices", "engine", "operator", "op")
PAGES = {
    "graph_ops": "suites.md#graph-operators",
    "grouped_gemm": "grouped_gemm.md",
    "mla_decode": "mla.md",
    **dict.fromkeys(("fused_moe", "matmul"), "kernels.md#shipped-kernels"),
    **dict.fromkeys(("vllm_moe", "sglang_moe"), "engines.md"),
}


def options(group: str) -> dict[str, dict[str, Any]]:
    names = sorted(GROUPS.options(group).keys() - {"none", "auto", "cpu"})
    return {name: GROUPS.content(group, name) for name in names}


def code(names: Iterable[object]) -> str:
    return ", ".join(f"`{name}`" for name in names)


def table(heading: str, columns: list[str], rows: Iterable[Iterable[object]]) -> str:
    lines = (f"| {' | '.join(map(str, row))} |" for row in (columns, ["---"] * len(columns), *rows))
    return "\n".join([heading, "", *lines])


def kernels() -> Iterator[list[str]]:
    cases = options("cases")
    for name, kernel in options("kernel").items():
        page = PAGES.get(kernel["source"].rpartition(".")[2], "families.md")
        settings = (key for key in kernel if key not in NOT_SETTINGS and not key.startswith("_"))
        yield [f"[`{name}`]({page})", code(cases.get(name, ())), code(settings)]


def gpus() -> Iterator[list[object]]:
    figures = ("device_name", "capability", "sms", "memory_gb", "bandwidth_tb_s", "tflops")
    return ([f"`{name}`", *(gpu[figure] for figure in figures)] for name, gpu in options("hardware").items())


def models() -> Iterator[list[object]]:
    for name, model in options("model").items():
        experts = "{topk} of {experts}, each {intermediate_size} wide".format(**model["moe"])
        precision = model.get("precision", model["dtype"])
        yield [f"`{name}`", precision, model["hidden_size"], experts, "yes" if "mla" in model else ""]


def levers(engine: dict[str, Any]) -> Iterator[list[str]]:
    for name, lever in engine["levers"].items():
        kinds = "".join(f", {kind}" for kind in ("lossy", "live") if kind in lever)
        words = [*(f"{variable}={value}" for variable, value in lever.get("env", {}).items()), *lever.get("flags", ())]
        when = [lever["when"]] if "when" in lever else []
        yield [f"`{name}`{kinds}", f"`{' '.join(map(str, words))}`", code(lever.get("values", ())), code(when)]


def page() -> str:
    gpu_columns = ["`hardware=`", "Name", "Capability", "SMs", "GB", "TB/s", "TFLOP/s"]
    parts = [
        "# Catalog\n\nThese are the options that kexp ships in `conf/`. `make docs` generates this page.",
        table("## Kernels", ["`kernel=`", "Case axes", "Settings"], kernels()),
        table("## GPUs", gpu_columns, gpus()),
        table("## Models", ["`model=`", "Precision", "Hidden size", "Experts", "MLA"], models()),
        "## Levers\n\n`kexp tune` tries these in order. You can [add your own](tune.md#levers-of-your-own).",
    ]
    for name, engine in options("engine").items():
        if engine.get("levers"):
            parts.append(table(f"### {name}", ["Lever", "Change", "Values", "When"], levers(engine)))
    return "\n\n".join(parts)


if __name__ == "__main__":
    print(page())
