"""The per-GPU lock: two kexp processes, of any user, never work on one card at once."""

import asyncio
import fcntl
import os
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from pathlib import Path

FOLDER = Path("/tmp")  # not TMPDIR, which a scheduler may give each job its own of
POLL_S = 0.002
DOOR, CARD = 0, 1  # two bytes of the file. Whoever waits holds the door, so the last holder cannot slip back in.


class GpuLock:
    """Linux drops it however the process ends, and a forked child does not inherit it. With no card it is free."""

    def __init__(self, uuid: str | None) -> None:
        self._path = uuid and FOLDER / f"kexp-{uuid}.lock"

    @asynccontextmanager
    async def turn(self) -> AsyncIterator[None]:
        if not self._path:
            yield
            return
        with suppress(FileExistsError):  # in a shared folder, Linux refuses O_CREAT on another user's file
            os.close(os.open(self._path, os.O_CREAT | os.O_EXCL))
            self._path.chmod(0o666)
        file = os.open(self._path, os.O_RDWR | os.O_NOFOLLOW)
        try:
            for byte in (DOOR, CARD):
                while not _take(file, byte):
                    await asyncio.sleep(POLL_S)
            fcntl.lockf(file, fcntl.LOCK_UN, 1, DOOR)
            yield
        finally:
            os.close(file)


def _take(file: int, byte: int) -> bool:
    try:
        fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB, 1, byte)
    except (BlockingIOError, PermissionError):
        return False
    return True
