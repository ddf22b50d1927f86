"""Where the registry and the results are, in a checkout and in an installed copy."""

from __future__ import annotations

import tempfile
from pathlib import Path

PACKAGE = Path(__file__).resolve().parent
IN_CHECKOUT = not (PACKAGE / "_shipped" / "models.py").is_file()
# Holds models.py and results/{published,community}.
SHIPPED = PACKAGE.parent if IN_CHECKOUT else PACKAGE / "_shipped"


def data_folder() -> Path:
    """Holds the default results.db and results/local/."""
    if IN_CHECKOUT:
        return PACKAGE.parent
    import platformdirs

    return platformdirs.user_data_path("trainspeed", appauthor=False)


def cache_folder() -> Path:
    import platformdirs

    folder = platformdirs.user_cache_path("trainspeed", appauthor=False)
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError:  # no home folder, as in some containers
        return Path(tempfile.mkdtemp(prefix="trainspeed-"))
    return folder


def shown(path: Path) -> str:
    """Relative where that is shorter."""
    return str(path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path)
