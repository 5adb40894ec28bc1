"""Finds what the store's filesystem allows, and keeps hosts apart where its locks do not do that."""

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
    """By this mount option, one host does not see another's locks."""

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
    """Keeps a file that says this host has the store open, and that lapses when it is no longer touched.

    Even a query is refused elsewhere: without locks it would take a write under way for a crashed one, and undo it.
    `filelock` cannot do this: any number of processes on one host share the store, and earlier releases read this file.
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
            others = sorted(other for other, _ in present if other != host)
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


def _present(asking: Path) -> set[tuple[str, str]]:
    """Returns hosts and their states. Ages are taken from our own file, so only the file server's clock counts."""
    now = asking.stat().st_mtime
    present = set()
    for file in asking.parent.glob("*.*.*"):
        with contextlib.suppress(FileNotFoundError):
            host, _, state = file.name.rsplit(".", 2)
            if now - file.stat().st_mtime < _LAPSE_SECONDS:
                present.add((host, state))
            else:
                file.unlink()
    return present
