"""A whole memory as one zip file: its catalogue, and the weights of each kept version."""

import re
import shutil
from pathlib import Path
from zipfile import ZIP_STORED, BadZipFile, ZipFile

from locas.atomic import whole_file
from locas.errors import LocasError
from locas.scratch import scratch_folder
from locas.store import CATALOGUE
from locas.store.checking import CheckWeights, catalogue_problems, damaged_versions
from locas.store.memory_dir import MemoryDir
from locas.store.store import Store

_PART = re.compile(rf"{re.escape(CATALOGUE)}|weights-\d{{1,18}}\.locas")


def is_zip(path: Path) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return file.read(4) == b"PK\3\4"


def save(folder: MemoryDir, path: Path, check: CheckWeights) -> list[str]:
    """Write a backup that `restore` accepts. Earlier versions that are damaged are left out, and
    their errors are returned."""
    name, advice = folder.path.name, f"`locas check {folder.path.name}` says how to repair it."
    with scratch_folder() as scratch:
        (copy := MemoryDir(scratch / name)).path.mkdir()
        missing = folder.copy_to(copy.path)
        damaged = damaged_versions(copy, check)
        if problem := damaged.get(copy.history.current().id):
            raise LocasError(f"{name} was not saved. {problem} {advice}")
        copy.history.stop_keeping(damaged)
        copy.recover()
        for found in catalogue_problems(copy):
            raise LocasError(f"{name} was not saved. {found.what} {advice}")
        with whole_file(path, private=True) as file, ZipFile(file, "w") as archive:
            for part in sorted(copy.path.iterdir()):
                archive.write(part, part.name)
    return [*damaged.values(), *(f"The file of version {each} is missing." for each in missing)]


def restore(store: Store, name: str, path: Path, check: CheckWeights) -> None:
    """Unpack a backup as the memory `name`. `check` raises if a version's weights are damaged."""
    foreign = LocasError(f"{path} is not a backup. `locas save --with-sources` writes those.")
    with store.building(name) as place:
        try:
            with ZipFile(path) as archive:
                parts = archive.infolist()
                # Nothing in a backup is compressed, so it can't unpack to more than its size.
                if CATALOGUE not in archive.namelist() or not all(
                    _PART.fullmatch(part.filename) and part.compress_type == ZIP_STORED
                    for part in parts
                ):
                    raise foreign
                for part in parts:
                    target = place / part.filename
                    with archive.open(part) as stream, whole_file(target, private=True) as file:
                        shutil.copyfileobj(stream, file)
        except (BadZipFile, EOFError, RuntimeError, ValueError) as error:
            raise LocasError(f"{path} is truncated or damaged. Copy or save it again.") from error
        folder = MemoryDir(place)
        folder.catalogue.sources()
        if not (kept := folder.history.kept()):
            raise foreign
        for version in kept:
            check(folder.weights_of(version.id), f"Version {version.id} in {path}")
