"""An export format: a table of numbers as an array of structs in a C header.

kexp export outputs/fused_moe-mixtral_8x7b-tp4 --format experiments/extending/c_header.py --to include/
"""

import re

import kexp


def files(table: kexp.Table) -> dict[str, str]:
    facts = table.provenance
    name = re.sub(r"\W+", "_", "_".join([str(facts["kernel"]), *(f"{k}{v}" for k, v in facts["shapes"].items())]))
    rows = [{**case, **config} for case, config in table.entries]
    lines = [
        f"// Tuned on {facts['device']}.",
        f"static const struct {{ int {', '.join(rows[0])}; }} {name}[] = {{",
        *(f"    {{{', '.join(str(int(value)) for value in row.values())}}}," for row in rows),
        "};",
    ]
    return {f"{name}.h": "\n".join(lines) + "\n"}
