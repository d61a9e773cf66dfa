"""Files are written in a hidden folder, and enter the user's only when all of them are whole."""

import contextlib
import glob
import os
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

from ..jit import locks
from .files import PathLike
from .refusals import some_of

# What makes a folder hold a model. The first two are what a loader looks for.
_MODEL_FILES = (
    "model.safetensors", "model.safetensors.index.json", "model-*-of-*.safetensors",
    "pytorch_model*.bin", "pytorch_model.bin.index.json", "hf_quant_config.json", "config.json",
)  # fmt: skip
_HIDDEN = ".nvfp4-saving-"


def check_free(path: PathLike, overwrite: bool) -> Path:
    target = Path(path).expanduser().resolve()
    if target.exists() and not target.is_dir():
        raise FileExistsError(f"{target}: already exists, and is not a folder")
    if not overwrite and (present := _model_files(target)):
        raise _taken(target, present)
    return target


@contextlib.contextmanager
def staged(path: PathLike, overwrite: bool) -> Iterator[Path]:
    """Gives a folder to write in. After an error, `path` is as it was."""
    target = check_free(path, overwrite)
    target.parent.mkdir(parents=True, exist_ok=True)
    prefix = f"{_HIDDEN}{target.name}-"
    for place in (target, target.parent):
        _remove_abandoned(place, prefix)
    # A folder that exists may be a mount point, or in a parent that we cannot write to.
    private = Path(
        tempfile.mkdtemp(prefix=prefix, dir=target if target.exists() else target.parent)
    )
    try:
        # Locked before it gets its name, so that no other save finds it free.
        with locks.attempt(private / "new lock"):
            (private / "new lock").rename(private / "lock")
            (new := private / "new").mkdir()  # unlike its parent, it gets the usual permissions
            yield new
            # Else a power cut could keep the renames and lose the contents.
            for file in filter(Path.is_file, new.rglob("*")):
                with file.open("r+b") as stream:
                    os.fsync(stream.fileno())
            if target.exists():
                _move_in(new, target, private / "old", overwrite)
            else:
                new.rename(target)
    finally:
        shutil.rmtree(private, ignore_errors=True)


def _model_files(folder: Path) -> list[Path]:
    return [file for pattern in _MODEL_FILES for file in sorted(folder.glob(pattern))]


def _taken(target: Path, files: list[Path]) -> FileExistsError:
    return FileExistsError(
        f"{target}: already exists, and holds {some_of(file.name for file in files)}. Pass another "
        "folder, or replace them with overwrite=True (--overwrite)"
    )


def _remove_abandoned(place: Path, prefix: str) -> None:
    """What a killed save left. A lock ends with its holder."""
    for lock in place.glob(f"{glob.escape(prefix)}*/lock"):
        with contextlib.suppress(OSError), locks.attempt(lock, create=False) as is_free:
            if is_free:
                shutil.rmtree(lock.parent)


def _move_in(new: Path, target: Path, aside: Path, overwrite: bool) -> None:
    """What a loader looks for leaves first and arrives last, so that no mixture ever loads."""
    arriving = sorted(new.iterdir(), key=lambda file: file.name in _MODEL_FILES[:2])
    namesakes = [target / file.name for file in arriving if os.path.lexists(target / file.name)]
    leaving = list(dict.fromkeys(_model_files(target) + namesakes))
    if leaving and not overwrite:
        raise _taken(target, leaving)
    aside.mkdir()
    moves = [(file, aside / file.name) for file in leaving]
    moves += [(file, target / file.name) for file in arriving]
    with contextlib.ExitStack() as undo:
        for source, destination in moves:
            source.rename(destination)
            undo.callback(destination.rename, source)
        undo.pop_all()
