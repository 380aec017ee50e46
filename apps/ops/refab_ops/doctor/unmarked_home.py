"""The check that `refab up` makes once, on a home that only releases without marks have used."""

from pathlib import Path

from refab_common.errors import StoreLost
from refab_common.storage.formats import FORMAT_FILE, MARKS_FOLDER
from refab_ops.local_cluster.home import HomePaths
from refab_ops.local_cluster.store_versions import check_home


def check_unmarked_home(root: Path) -> None:
    """Raises StoreLost if one of the home's databases lacks events that another has applied.

    The services cannot see this for themselves if the bus's store is lost too, because they have no other witness yet.
    """
    home = HomePaths(root)
    if (home.data / MARKS_FOLDER).exists() or not any(home.data.glob(f"*/{FORMAT_FILE}")):
        return
    from refab_ops.backup.installation import Installation  # These are slow to import.
    from refab_ops.backup.lost_stores import find_lost_stores

    check_home(home)  # A newer release's home must be refused as such.
    for error in find_lost_stores(Installation.of_home(home)):
        if isinstance(error, StoreLost):
            raise error
