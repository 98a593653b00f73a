"""Which file system a path is on."""

import os

MOUNT_TABLE = "/proc/self/mountinfo"

# SQLite's write-ahead log needs memory shared between its users, which these cannot give.
_NETWORK = frozenset(
    {"9p", "afs", "beegfs", "ceph", "cifs", "daos", "gfs2", "glusterfs", "gpfs", "lustre", "ncpfs"}
    | {"nfs", "nfs4", "ocfs2", "orangefs", "panfs", "pvfs2", "smb3", "smbfs", "vboxsf", "virtiofs", "wekafs"}
    # An automount that has not been mounted yet, Cray's DVS, and StorNext.
    | {"autofs", "cvfs", "dvs"}
)
# Most FUSE mounts on a cluster are remote (sshfs, gcsfuse, JuiceFS), so all count as such but these.
_LOCAL_FUSE = frozenset({"fuse.fuse-overlayfs", "fuse.gocryptfs", "fuse.encfs", "fuse.mergerfs"})


def file_system(path: str) -> str:
    """Finds the type of the mount that holds `path`, which need not exist; "unknown" without a mount table."""
    # Looking inside a path first makes the automounter mount it, so that the table has its real type.
    os.path.exists(os.path.join(path, "."))
    try:
        with open(MOUNT_TABLE, "rb", buffering=0) as table:
            lines = os.fsdecode(table.read()).split("\n")
    except OSError:
        return "unknown"
    escaped = os.path.realpath(path).rstrip("/") + "/"
    for mark in "\\ \t\n":
        escaped = escaped.replace(mark, f"\\{ord(mark):03o}")
    found, longest = "unknown", 0
    for line in lines:
        mount, separator, details = line.partition(" - ")
        if separator:
            point = mount.split(" ")[4].rstrip("/") + "/"
            # Of two mounts at one point, the later hides the earlier.
            if escaped.startswith(point) and len(point) >= longest:
                found, longest = details.split(" ")[0], len(point)
    return found


def is_network(kind: str) -> bool:
    """Whether a type of file system is, or may well be, on another machine."""
    return kind in _NETWORK or (kind.split(".")[0] == "fuse" and kind not in _LOCAL_FUSE)
