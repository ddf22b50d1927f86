"""Run files and the database, kept in step. The files come first: the database can be rebuilt from them."""

from __future__ import annotations

import contextlib
import os
import tempfile
import warnings
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from trainspeed import paths
from trainspeed.errors import InputError, StoreError
from trainspeed.record import COLUMNS, Run
from trainspeed.results import database, runfile
from trainspeed.results.database import Database, Where

TRACKED_SOURCES = ("published", "community")


def files_in(folder: Path) -> Iterator[tuple[str, str]]:
    """The folder and name of each run file below a folder. Plain strings: there may be 100,000."""
    for place, _, names in os.walk(folder):
        for name in names:
            if name.endswith(".json") and not name.startswith("."):
                yield place, name


def _id_of(place: str, name: str) -> str | None:
    """A file that someone has renamed must be opened to find out."""
    if runfile.ID.fullmatch(run_id := runfile.id_in_name(name)):
        return run_id
    with contextlib.suppress(InputError):
        return runfile.read(Path(place, name)).id
    return None


class Store:
    def __init__(self, db: str | os.PathLike[str] | None = None, warn: Callable[[str], None] = warnings.warn) -> None:
        default = paths.data_folder() / "results.db"
        self.path = Path(db or os.environ.get("TRAINSPEED_DB") or default).expanduser()
        self.is_default = self.path.resolve() == default.resolve()
        self.warn = warn
        if self.is_default:
            self.folder = paths.data_folder() / "results" / "local"
            self.tracked_folders = [paths.SHIPPED / "results" / source for source in TRACKED_SOURCES]
            with contextlib.suppress(OSError):
                default.parent.mkdir(parents=True, exist_ok=True)
        else:
            self.folder = Path(f"{self.path}.runs")
            self.tracked_folders = []

    def check_destination(self) -> None:
        """Refuses a mistyped path before a long run."""
        if os.path.isdir(self.path):
            raise InputError(f"--db {self.path} is a folder; name a file, such as {self.path / 'results.db'}.")
        if not os.path.isdir(self.path.parent):
            raise InputError(f"--db {self.path}: the folder {self.path.parent} does not exist; create it first.")

    def save(self, run: Run) -> Path:
        """Writes the run's file, then its row. If the row fails, the error says where the file is."""
        try:
            file = runfile.write(run, self.folder)
        except OSError as error:
            raise StoreError(f"Cannot write to {self.folder}: {error.strerror}. {_rescue(run)}") from error
        try:
            with database.connect(self.path) as db, db.writing():
                db.put([run])
                db.put(self._lacking(db))
        except StoreError as error:
            raise StoreError(f"{error} The run is safe in {file}, and is added once the database opens.") from error
        return file

    @contextlib.contextmanager
    def importing(self) -> Iterator[Database]:
        """The database, locked from the first look at it to the last `put`, so two imports cannot cross."""
        self.check_destination()
        with database.connect(self.path) as db, db.writing():
            db.put(self._lacking(db))
            yield db

    def put(self, db: Database, runs: Sequence[Run]) -> None:
        """For imports, whose originals remain: the files are not flushed to disk one by one."""
        try:
            for run in runs:
                runfile.write(run, self.folder, durable=False)
        except OSError as error:
            raise StoreError(f"Cannot write to {self.folder}: {error.strerror}.") from error
        db.put(runs)

    def forget(self, run_ids: Collection[str]) -> None:
        for folder in self.tracked_folders:
            for place, name in files_in(folder):
                if runfile.id_in_name(name) in run_ids:
                    raise InputError(
                        f"{Path(place, name)} is among the tracked results, and only local runs can be forgotten. "
                        "If you submitted it by mistake, delete that file first."
                    )
        with database.connect(self.path) as db, db.writing():
            for run_id in run_ids:
                db.delete(run_id)
            # Before the commit: a file without its row would come back.
            for place, name in list(files_in(self.folder)):
                if _id_of(place, name) in run_ids:
                    Path(place, name).unlink()

    def _lacking(self, db: Database) -> list[Run]:
        """The runs whose files are there and whose rows are not, and local runs that are now tracked."""
        lacking: dict[str, Run] = {}
        known_ids, searches = db.distinct("id"), []
        if self.tracked_folders:
            tracked_ids = db.distinct("id", {"source": TRACKED_SOURCES})
            tracked_files = [file for folder in self.tracked_folders for file in files_in(folder)]
            # A submitted run whose tracked file is gone is a local run again.
            known_ids -= tracked_ids - {runfile.id_in_name(name) for _, name in tracked_files}
            searches.append((tracked_files, tracked_ids))
        for files, known in [(files_in(self.folder), known_ids), *searches]:
            for place, name in sorted(file for file in files if runfile.id_in_name(file[1]) not in known):
                try:
                    run = runfile.read(Path(place, name))
                except InputError as error:
                    self.warn(f"Skipped {error}.")
                    continue
                if run.id not in known:
                    lacking[run.id] = run
        return list(lacking.values())

    @contextlib.contextmanager
    def open(self) -> Iterator[Database]:
        """The database, with every run file in it. Reading never makes an empty one of a mistyped path."""
        if os.path.isdir(self.path) or not (self.is_default or self.path.exists() or self.folder.is_dir()):
            raise InputError(f"There is no database at {self.path}; check --db, or make a run to create it.")
        with contextlib.ExitStack() as stack:
            can_open = self.path.exists() or database.is_writable(self.path)
            db = stack.enter_context(database.connect(self.path) if can_open else database.in_memory(None))
            lacking = self._lacking(db)
            if lacking or not db.is_current():
                try:
                    with database.connect(self.path) as writer, writer.writing():
                        writer.put(lacking)
                except StoreError as error:
                    self.warn(f"{error} Its run files are shown all the same.")
                    can_open = False
                if not can_open:
                    db = stack.enter_context(database.in_memory(db))
                    with db.writing():
                        db.put(lacking)
            yield db

    def own_rows(self, columns: Iterable[str]) -> list[dict[str, Any]]:
        """The runs made on this machine, submitted ones included."""
        if not (self.path.exists() or self.folder.is_dir()):
            return []
        ids = [runfile.id_in_name(name) for _, name in files_in(self.folder)]
        return self.rows({"id": ids, "source": ["local", "community"]}, columns)

    def rows(self, where: Where | None = None, columns: Iterable[str] = COLUMNS) -> list[dict[str, Any]]:
        with self.open() as db:
            return db.rows(where, columns)

    def runs(self, where: Where | None = None) -> list[Run]:
        with self.open() as db:
            return db.runs(where)


def _rescue(run: Run) -> str:
    """A finished run must survive even when its folder cannot be written."""
    try:
        file = runfile.write(run, Path(tempfile.mkdtemp(prefix="trainspeed-")))
    except OSError:
        return f"The run is not saved anywhere; this is its file: {' '.join(runfile.dumps(run).splitlines())}"
    return f"The run is safe in {file}; `import` that file to add it."
