"""`kexp schema`"""

import json

from kexp.cli.groups import CONF, GROUPS, Groups, add_config_dir
from kexp.cli.main import command_parser
from kexp.core.files import read_json

SCHEMA = CONF / "experiment.schema.json"


def main(argv: list[str]) -> int:
    parser = command_parser("schema", "kexp schema > kexp.schema.json")
    add_config_dir(parser)
    groups, schema = Groups.given(parser.parse_args(argv)), read_json(SCHEMA)
    for group in GROUPS:  # an editor offers these, and still accepts a name that it does not know
        schema["properties"][group]["examples"] = sorted(set(groups.options(group)) - {"none"})
    print(json.dumps(schema, indent=2))
    return 0
