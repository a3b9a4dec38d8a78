"""`kexp schema`"""

import json

from kexp.cli.main import add_config_dir, command_parser
from kexp.config.groups import CONF, GROUPS, ConfigGroups
from kexp.core.files import read_json

SCHEMA = CONF / "experiment.schema.json"


def main(argv: list[str]) -> int:
    parser = command_parser("schema", "kexp schema > kexp.schema.json")
    add_config_dir(parser)
    groups, schema = ConfigGroups.with_config_dir(parser.parse_args(argv).config_dir), read_json(SCHEMA)
    for group in GROUPS:  # an editor offers these, and still accepts a name that it does not know
        schema["properties"][group]["examples"] = sorted(set(groups.options(group)) - {"none"})
    print(json.dumps(schema, indent=2))
    return 0
