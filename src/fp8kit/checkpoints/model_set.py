"""A folder of several models, such as a pipeline's, written whole or not at all."""

from __future__ import annotations

import filecmp
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from fp8kit.checkpoints import file_names
from fp8kit.checkpoints.earlier_output import RECORD, EarlierOutput, digest_of
from fp8kit.checkpoints.text import write_json
from fp8kit.checkpoints.writer import replaceable
from fp8kit.staging import staged


@contextmanager
def write_model_set(
    folder: str | os.PathLike[str], is_fp8: bool, overwrite: bool
) -> Iterator[Path]:
    """An empty folder to fill. It replaces an earlier output in `folder`; other files stay."""
    folder = Path(folder).expanduser()
    with staged(replaceable(folder)) as draft:
        earlier = _EarlierSet(folder, overwrite)
        earlier.check_model(is_fp8)
        draft.mkdir()
        yield draft
        files = sorted(filter(Path.is_file, draft.rglob("*")))
        digests = {path.relative_to(draft).as_posix(): digest_of(path) for path in files}
        write_json(draft / RECORD, {"fp8": is_fp8, "sha256": digests})
        earlier.check_parts(draft)
        earlier.check_side_files(draft)
        earlier.keep_others(draft)


class _EarlierSet(EarlierOutput):
    def __init__(self, folder: Path, overwrite: bool) -> None:
        super().__init__(folder, overwrite)
        if self._record:
            self.outdated = {RECORD, *self._recorded}

    def check_model(self, writes_fp8: bool) -> None:
        if not self._record or (self.folder / file_names.ADAPTER_CONFIG).exists():
            super().check_model(writes_fp8)
        elif writes_fp8 and not (self._record.get("fp8") or self.overwrite):
            self.refuse("a model that is not quantised")

    def check_parts(self, new: Path) -> None:
        """Weights or a tokenizer that stayed beside a part might be loaded with it."""
        for part in {path.parent.relative_to(new) for path in new.rglob("*") if path.is_file()}:
            folder = self.folder / part
            if folder != self.folder and folder.is_symlink():  # what it leads to stays as it is
                self._give_up(part.as_posix(), "a link")
                continue
            found = {path.name for path in folder.glob("*") if path.is_file()}
            names = {*filter(file_names.is_weights_file, found), file_names.CONFIG} & found
            for name in sorted(names | file_names.standard_side_files(folder)):
                path = part / name
                if not ((new / path).is_file() and filecmp.cmp(new / path, folder / name, False)):
                    self._give_up(path.as_posix(), "a file that fp8kit did not write")

    def _give_up(self, name: str, what: str) -> None:
        if name not in self.outdated and not self.overwrite:
            self.refuse(f"{name}, {what}")
        self.outdated.add(name)
