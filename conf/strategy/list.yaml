# Only these configs, and the incumbents.
name: list
configs: []
