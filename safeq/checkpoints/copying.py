"""Copying a folder so that the copy appears whole or not at all."""

import json
import os
import shutil
import socket
import stat
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout
from safetensors import SafetensorError

from safeq.errors import CheckpointError
from safeq.report import Finding

_SCRATCH = ".safeq-"
# They record the source's files by their hashes, and Git's holds the old weights once more.
_BOOKKEEPING = (".git", ".cache/huggingface")


def walk(folder: Path, target: Path, above: tuple[Path, ...] = ()) -> Iterator[Path]:
    """Every entry, parents first. Links are followed, unless the walk would never end."""
    above = (*above, folder.resolve())
    for path in sorted(folder.iterdir()):
        if any(map(path.match, _BOOKKEEPING)) or path.name.startswith(_SCRATCH):
            continue
        yield path
        if path.is_dir() and not _leads_back(path, target, above):
            yield from walk(path, target, above)


def copy_entries(paths: list[Path], source: Path, copy: Path, target: Path) -> None:
    """`paths` come from `walk`. `copy` will be renamed to `target`."""
    for path in paths:
        relative = path.relative_to(source)
        above = tuple((source / parent).resolve() for parent in relative.parents)
        if path.is_file():
            shutil.copyfile(path, copy / relative)
            copy_mode(path, copy / relative)
        elif path.is_dir() and not _leads_back(path, target, above):
            (copy / relative).mkdir()
        elif path.is_dir() and path.resolve() in above:
            steps = [os.pardir] * above.index(path.resolve())
            (copy / relative).symlink_to(Path(*steps), target_is_directory=True)
        elif path.is_symlink():  # to nowhere, to a device, or to a folder around the checkpoint
            (copy / relative).symlink_to(os.path.realpath(path))
        else:
            raise CheckpointError(f"{path} is a pipe, a socket or a device. Move it away first.")


def copy_mode(original: Path, copy: Path) -> None:
    copy.chmod(original.stat().st_mode & 0o777 | stat.S_IWUSR)


def copy_as_utf8(original: Path, copy: Path) -> None:
    """A JSON file, in the only encoding that stock reads."""
    content = original.read_bytes()
    copy.write_bytes(content.decode(json.detect_encoding(content)).encode())


def refuse_inside(target: Path, source: Path) -> None:
    if target.resolve().is_relative_to(source.resolve()):
        raise CheckpointError(f"{target} is inside {source}, which is never changed.")


def refuse_existing(target: Path) -> None:
    if os.path.lexists(target):
        raise CheckpointError(f"{target} already exists. Choose a new path.")


@contextmanager
def staging(target: Path) -> Iterator[Path]:
    """A path on the disk of `target`, which one rename turns into `target` when all went well."""
    try:
        with tempfile.TemporaryDirectory(prefix=_SCRATCH, dir=_nearest(target)) as scratch:
            lock, unfinished = _parts(Path(scratch))
            with lock:  # the system releases it, however the process ends
                unfinished.mkdir()
                yield unfinished / target.name
                refuse_existing(target)
                target.parent.mkdir(parents=True, exist_ok=True)
                (unfinished / target.name).rename(target)
    except CheckpointError:
        raise
    except (OSError, SafetensorError) as error:
        raise CheckpointError(f"Cannot write {target}: {error}") from error


def clear_leftovers(target: Path) -> list[Finding]:
    """Remove what killed runs left where `target` will be staged, and name what may be theirs."""
    findings = []
    for scratch in sorted(_nearest(target).glob(f"{_SCRATCH}*/")):
        lock, unfinished = _parts(scratch)
        try:
            # Without `unfinished`, its run may be about to take the lock, or on another machine.
            if unfinished.is_dir() and not scratch.is_symlink():
                lock.acquire(blocking=False)
                lock.release()
                shutil.rmtree(scratch)
                message = "A run that was killed left this folder. It has been removed."
                findings.append(Finding("leftover", str(scratch), message, "", "repaired"))
                continue
        except Timeout:
            continue
        except OSError:  # such as another user's
            pass
        message = "Another run is writing to this folder, or was killed and left it."
        fix = "Delete it, unless that run is still going."
        findings.append(Finding("leftover", str(scratch), message, fix, "warning"))
    return findings


def _parts(scratch: Path) -> tuple[FileLock, Path]:
    """The lock, and the folder that it guards. A shared disk may not show other machines' locks."""
    return FileLock(scratch / "lock"), scratch / f"on-{socket.gethostname()}"


def _nearest(target: Path) -> Path:
    return next(parent for parent in target.absolute().parents if os.path.exists(parent))


def _leads_back(path: Path, target: Path, above: tuple[Path, ...]) -> bool:
    return any(place.is_relative_to(path.resolve()) for place in (*above, target.resolve()))
