"""Finds the version to convert, and adds the new one to its model's folder."""

import copy
import errno
import os
import shutil
import tempfile
from pathlib import Path

from google.protobuf import text_format

from inferbus.config.parameters import OWN_PREFIX
from inferbus.config.rules import fill_defaults
from inferbus.config.text import parse_config, read_text
from inferbus.protocol.protos import Message
from inferbus.system.errors import SetupError
from inferbus_workers.backends.catalog import fill_backend
from inferbus_workers.repository.folders import CONFIG_FILE, layout_of

RECORD_FILE = "optimized.json"
PLAN_FILE = "model.plan"


class Original:
    def __init__(self, path: Path) -> None:
        """`path` is a model's folder, a version's, or a version's file."""
        path = Path(os.path.abspath(path))
        if not path.exists():
            raise SetupError(f"{path} does not exist; give a model's folder in a repository")
        inner = path.parent if path.is_file() or path.suffix.lower() == ".onnx" else path
        is_version = inner.name in map(str, layout_of(inner.parent).versions) and not layout_of(inner).versions
        self.folder = inner.parent if is_version else inner
        layout = layout_of(self.folder)
        # Converting what was converted would add one loss to another.
        unconverted = [number for number in layout.versions if not (self.folder / str(number) / RECORD_FILE).exists()]
        if not (is_version or unconverted):
            raise SetupError(
                f"{self.folder} has no version to convert; give a folder like MODEL, with MODEL/1/model.onnx"
            )
        self.version = int(inner.name) if is_version else unconverted[-1]
        self._config_path, self._has_own_config = layout.config_of(self.version), self.version in layout.own
        self._written = parse_config(read_text(self._config_path) if self._config_path else "", str(self._config_path))
        self.config = self.filled(self._written, self.folder / str(self.version))
        if self.config.backend != "onnxruntime":
            kind = f"a {self.config.backend} model" if self.config.backend else "an ensemble"
            raise SetupError(f"version {self.version} of {self.folder} is {kind}; only ONNX models can be converted")

    def filled(self, written: Message, version_folder: Path) -> Message:
        config = copy.deepcopy(written)
        config.name = self.folder.name
        fill_backend(config, version_folder)
        fill_defaults(config)
        return config

    def prepare_same_config(self, draft: Path) -> Message:
        if self._has_own_config and self._config_path:
            shutil.copyfile(self._config_path, draft / CONFIG_FILE)
        return self.config

    def prepare_plan_config(self, draft: Path) -> Message:
        """The model's config names ONNX Runtime, so a plan's version gets one of its own."""
        config = copy.deepcopy(self._written)
        config.backend, config.platform = "tensorrt", ""
        for field in ("default_model_filename", "cc_model_filenames"):
            config.ClearField(field)
        for field in ("execution_accelerators", "graph"):
            if config.optimization.HasField(field):
                config.optimization.ClearField(field)
        for key in [key for key in config.parameters if not key.startswith(OWN_PREFIX)]:
            del config.parameters[key]
        on_gpus = [copy.deepcopy(group) for group in config.instance_group if group.kind != group.KIND_CPU]
        config.ClearField("instance_group")
        config.instance_group.extend(on_gpus)
        if self._config_path:  # with none, the file's name tells the backend, and this one would govern the others
            (draft / CONFIG_FILE).write_text(text_format.MessageToString(config, as_utf8=True), "utf-8")
        return self.filled(config, draft)

    def require_writable(self) -> None:
        if not os.access(self.folder, os.W_OK):
            raise SetupError(f"cannot write to {self.folder}; work on a copy, or pass --dry-run")

    def publish(self, draft: Path) -> int:
        """One rename shows the whole version. Until then it lies in a hidden folder, which servers pass over."""
        with tempfile.TemporaryDirectory(prefix=".optimizing-", dir=self.folder) as hidden:
            (staged := Path(hidden, "version")).mkdir()
            for file in draft.iterdir():
                with file.open("rb") as source, (staged / file.name).open("wb") as target:
                    shutil.copyfileobj(source, target)
                    target.flush()
                    os.fsync(target.fileno())
            number = max(layout_of(self.folder).versions, default=0) + 1
            while not _rename_if_free(staged, self.folder / str(number)):
                number += 1
        return number


def _rename_if_free(folder: Path, target: Path) -> bool:
    """If another program takes the name in between, the kernel refuses unless that is an empty folder."""
    if os.path.lexists(target):
        return False
    try:
        folder.rename(target)
    except OSError as error:
        if error.errno in (errno.EEXIST, errno.ENOTEMPTY, errno.ENOTDIR):
            return False
        raise
    return True
