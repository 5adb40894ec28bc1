"""What the store's filesystem allows, and how hosts are kept apart where its locks do not do that."""

import contextlib
import platform
import threading
import uuid
from dataclasses import dataclass
from pathlib import Path

from evalsweep.tasks.errors import InputError

_NETWORK = ("nfs", "lustre", "gpfs", "cifs", "smb", "ceph", "beegfs", "weka", "panfs", "fuse", "9p", "afs", "virtiofs")
_LOCAL_LOCKS = {"localflock", "noflock", "nolock", "nobrl", "local_lock=all", "local_lock=posix"}
_TOUCH_SECONDS = 10
_LAPSE_SECONDS = 60


@dataclass(frozen=True, slots=True)
class Mount:
    kind: str
    local_locks: str | None
    """The mount option by which one host does not see another's locks."""

    @property
    def on_network(self) -> bool:
        return self.kind.startswith(_NETWORK)


def mount_of(folder: Path) -> Mount:
    import psutil

    real = folder.resolve()
    mounts = [mount for mount in psutil.disk_partitions(all=True) if real.is_relative_to(mount.mountpoint)]
    if (nearest := max(reversed(mounts), key=lambda mount: len(mount.mountpoint), default=None)) is None:
        return Mount("unknown", None)
    return Mount(nearest.fstype, max(_LOCAL_LOCKS.intersection(nearest.opts.split(",")), default=None))


class Presence:
    """A file that says this host has the store open, and lapses when it is no longer touched.

    Even a query is refused elsewhere: without locks it would take a write under way for a crashed one, and undo it.
    """

    def __init__(self, store: Path, mount: Mount) -> None:
        host = platform.node()
        self._file = store / "hosts" / f"{host}.{uuid.uuid4().hex}.open"
        self._closed = threading.Event()
        asking = self._file.with_suffix(".asking")
        try:
            asking.parent.mkdir(exist_ok=True)
            asking.touch()
            present = _present(asking)
            others = sorted(own for own, _ in present if own != host)
            if others and (host, "open") not in present:
                raise InputError(
                    f"{others[0]} has the store {store} open, and its mount's locks are local ({mount.local_locks}).",
                    f"Use it from that host, or mount it with working locks. If that host's run was killed, wait "
                    f"{_LAPSE_SECONDS} s.",
                )
            asking.replace(self._file)
        except OSError as error:
            raise InputError(
                f"{asking.parent} cannot be written: {error.strerror}.", "Check its permissions."
            ) from None
        finally:
            with contextlib.suppress(OSError):
                asking.unlink(missing_ok=True)
        threading.Thread(target=self._keep, daemon=True).start()

    def close(self) -> None:
        self._closed.set()
        self._file.unlink(missing_ok=True)

    def _keep(self) -> None:
        while not self._closed.wait(_TOUCH_SECONDS):
            with contextlib.suppress(OSError):
                self._file.touch()


def _present(own: Path) -> set[tuple[str, str]]:
    """Hosts and their states. Times are compared with our own file's, so that only the file server's clock counts."""
    now, found = own.stat().st_mtime, set()
    for file in own.parent.glob("*.*.*"):
        with contextlib.suppress(FileNotFoundError):
            host, _, state = file.name.rsplit(".", 2)
            found.add((host, state)) if now - file.stat().st_mtime < _LAPSE_SECONDS else file.unlink()
    return found
