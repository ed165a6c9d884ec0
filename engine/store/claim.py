"""Gives a run its folder in a store. Every call blocks on the store.

Readers follow the last folder, and its writer prunes those before it. So folders must be in the
order in which their runs took over, though a run begins its folder only with its first version.

Say a coordinator admits A and then B, while A is cut off from it. If B stores a version first, A
must not begin a folder after B's. A cannot ask the coordinator, so each run leaves its epoch in its
folder. Both write theirs before they look for the last time, so if they begin at once, at least one
sees the other: A gives up, or B moves to a later folder.
"""

from __future__ import annotations

import re

from sparsesync.control.errors import TransportError
from sparsesync.engine.store.manifest import RunFolder
from sparsesync.engine.store.objects import Objects
from sparsesync.engine.store.routes import run_folders

MAX_CLAIMS = 4
#: Each costs a listing. Newer runs lie at the end, but for the few that gave up as they began.
FOLDERS_CHECKED = 8
_EPOCH = re.compile(r"[0-9]{1,19}")


def next_folder(folders: list[RunFolder], run: str) -> RunFolder:
    return RunFolder(folders[-1].serial + 1 if folders else 1, run)


def claim_folder(store: Objects, run: str, epoch: int, age_s: float) -> RunFolder:
    """For a run that a separate coordinator admitted at most `age_s` ago.

    An epoch that this coordinator's clock cannot have reached yet is ignored.
    """
    later = range(epoch + 1, epoch + int(age_s * 1e9))
    for _ in range(MAX_CLAIMS):
        folders = run_folders(store)
        for folder in folders[-FOLDERS_CHECKED:]:
            if folder.run != run and any(found in later for found in _epochs(store, folder)):
                raise TransportError(
                    f"a newer run, {folder.run}, has taken over {store.url}: "
                    "if that one has ended, restart this trainer"
                )
        is_last = bool(folders) and folders[-1].run == run
        if is_last and _epochs(store, folders[-1]):
            return folders[-1]
        write_epoch(store, folders[-1] if is_last else next_folder(folders, run), epoch)
    raise TransportError(f"{store.url} does not list this run's folder as its last")


def write_epoch(store: Objects, folder: RunFolder, epoch: int) -> None:
    store.write(f"{folder}/epochs/{epoch}", b"")


def _epochs(store: Objects, folder: RunFolder) -> list[int]:
    return [int(name) for name in store.names(f"{folder}/epochs") if _EPOCH.fullmatch(name)]
