"""The folder of --config-dir as a source for Hydra, so that its files are read like any other of the user's."""

import re
from pathlib import Path

from hydra._internal.core_plugins.file_config_source import FileConfigSource
from hydra.plugins.config_source import ConfigResult
from omegaconf import OmegaConf

from kexp.cli.groups import SUFFIXES
from kexp.cli.run.files import anchor_paths
from kexp.cli.yamlfile import read_yaml
from kexp.core.files import read_text

ROOT = "config"
NAMED = ("hardware", "model", "kernel", "engine")  # their name is the file's, unless they state another
PACKAGE = re.compile(r"(?:\s*#.*\n)*?\s*#\s*@package\s+(\S+)")


class OwnGroups(FileConfigSource):
    @staticmethod
    def scheme() -> str:
        return "kexp"

    def is_config(self, config_path: str) -> bool:
        return self._file(config_path) is not None

    def load_config(self, config_path: str) -> ConfigResult:
        path = self._file(config_path)
        assert path is not None
        content, header = read_yaml(path), PACKAGE.match(read_text(path))
        package = header and header[1]
        if config_path.partition("/")[0] in NAMED and not package and "defaults" not in content:
            content.setdefault("name", path.stem)
        anchor_paths(content if package == "_global_" else {package or config_path.partition("/")[0]: content}, path)
        return ConfigResult(self.provider, self.full_path(), OmegaConf.create(content), {"package": package})

    def _file(self, config_path: str) -> Path | None:
        """The root is always kexp's own: a folder that also serves another Hydra application has one too."""
        name = re.sub(r"\.ya?ml$", "", config_path)
        candidates = [] if name == ROOT else [Path(self.path, name + suffix) for suffix in SUFFIXES]
        return next(filter(Path.is_file, candidates), None)
