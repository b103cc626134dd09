"""A program that unpacks a tar archive into an empty folder. Its arguments: the archive, and the folder.

tarfile's own filters do not fit: one refuses the absolute link that every venv has, and early 3.11 releases lack them.
"""

import lzma
import os
import shutil
import sys
import tarfile
import zlib
from pathlib import Path

from inferbus.system.errors import LoadError, quoted

LIMIT_VARIABLE = "INFERBUS_MAX_ENVIRONMENT_GIB"
DEFAULT_LIMIT_GIB = 32
_BLOCK_BYTES = 4096  # charged for every entry, so that the limit bounds their number too
_REPACK = "pack the environment again, with conda-pack or tar"


def unpack(archive: Path, folder: Path, limit_gib: float) -> None:
    links, total_bytes = [], 0
    with tarfile.open(archive) as tar:
        for member in tar:
            if (total_bytes := total_bytes + max(member.size, 0) + _BLOCK_BYTES) > limit_gib * 2**30:
                raise LoadError(f"it holds more than {limit_gib:g} GiB; make it smaller, or raise {LIMIT_VARIABLE}")
            path = _place(folder, member.name)
            if member.issym():
                links.append(member)
            elif member.isdir():
                path.mkdir(exist_ok=True)
            elif member.islnk():
                os.link(_place(folder, member.linkname), path)
            elif member.isfile() and (content := tar.extractfile(member)):
                with path.open("wb") as file:
                    shutil.copyfileobj(content, file)
                path.chmod(member.mode & 0o755 | 0o600)
                os.utime(path, (member.mtime, member.mtime))  # or its bytecode would look stale
            else:
                raise LoadError(f"{quoted(member.name)} is a device or a pipe; remove it, and {_REPACK}")
    for member in links:  # last, so that no file is written through one
        if os.path.lexists(folder / member.name):
            raise LoadError(f"{quoted(member.name)} is both a link and another entry; {_REPACK}")
        _place(folder, member.name).symlink_to(member.linkname)


def _place(folder: Path, name: str) -> Path:
    path = Path(os.path.realpath(folder / name))
    if not path.is_relative_to(folder):
        raise LoadError(f"{quoted(name)} leads outside the archive; {_REPACK}")
    path.parent.mkdir(parents=True, exist_ok=True)
    return path


def _limit_gib() -> float:
    text = os.environ.get(LIMIT_VARIABLE) or str(DEFAULT_LIMIT_GIB)
    if not text.replace(".", "", 1).isdecimal():
        raise LoadError(f"{LIMIT_VARIABLE} is {quoted(text)}; expected a number")
    return float(text)


def main() -> None:
    try:
        unpack(Path(sys.argv[1]), Path(sys.argv[2]).resolve(), _limit_gib())
    except LoadError as error:
        sys.exit(str(error))
    except (tarfile.TarError, EOFError, zlib.error, lzma.LZMAError) as error:
        sys.exit(f"it is not a whole tar archive ({str(error).splitlines()[0].rstrip(':')}); {_REPACK}")
    except OSError as error:
        sys.exit(f"{error}; check the archive, and the free space of INFERBUS_CACHE_DIR")


if __name__ == "__main__":
    main()
