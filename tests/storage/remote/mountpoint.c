// Preloaded, this makes the folder $MOUNT refuse what Mountpoint for S3 refuses, with its errors.
// $MOUNT_ALLOWS may name "overwrite" and "delete", as its options do, and "rename" to a free name, as S3 Express does.
// Unlike Mountpoint, it shows other processes the size of a file that is still being written.
#define _GNU_SOURCE
#include <errno.h>
#include <fcntl.h>
#include <stdarg.h>
#include <stdlib.h>
#include <string.h>
#include <sys/file.h>
#include <sys/syscall.h>
#include <unistd.h>

static int is_mounted(const char *path) {
    const char *mount = getenv("MOUNT");
    return mount && !strncmp(path, mount, strlen(mount));
}

static int allows(const char *what) { return getenv("MOUNT_ALLOWS") && strstr(getenv("MOUNT_ALLOWS"), what); }

static int fail(int number) {
    errno = number;
    return -1;
}

static int really_open(const char *path, int flags, int mode) { return syscall(SYS_openat, AT_FDCWD, path, flags, mode); }

// A writer holds an flock.
static int is_being_written(const char *path) {
    int file = really_open(path, O_RDONLY | O_CLOEXEC, 0);
    int is_locked = file >= 0 && flock(file, LOCK_SH | LOCK_NB);
    if (file >= 0) close(file);
    return is_locked;
}

int open(const char *path, int flags, ...) {
    va_list rest;
    va_start(rest, flags);
    int mode = va_arg(rest, int), writes = (flags & O_ACCMODE) != O_RDONLY;
    va_end(rest);
    if (!is_mounted(path)) return really_open(path, flags, mode);
    if (!access(path, F_OK)) {
        if (flags & O_EXCL) return fail(EEXIST);
        if (is_being_written(path) || (writes && !(flags & O_TRUNC && allows("overwrite")))) return fail(EPERM);
    }
    if (flags & O_APPEND) return fail(EINVAL);
    int file = really_open(path, flags, mode);
    if (file >= 0 && writes) flock(file, LOCK_EX);
    return file;
}
int open64(const char *, int, ...) __attribute__((alias("open")));

int rename(const char *from, const char *to) {
    if (is_mounted(to) && !allows("rename")) return fail(ENOSYS);
    if (is_mounted(to) && !access(to, F_OK)) return fail(EEXIST);
    return syscall(SYS_renameat2, AT_FDCWD, from, AT_FDCWD, to, 0);
}

int unlink(const char *path) {
    if (is_mounted(path) && !access(path, F_OK) && (!allows("delete") || is_being_written(path))) return fail(EPERM);
    return unlinkat(AT_FDCWD, path, 0);
}

int link(const char *from, const char *to) { return is_mounted(to) ? fail(EPERM) : linkat(AT_FDCWD, from, AT_FDCWD, to, 0); }

int symlink(const char *from, const char *to) { return is_mounted(to) ? fail(EPERM) : symlinkat(from, AT_FDCWD, to); }

int chmod(const char *path, mode_t mode) { return is_mounted(path) ? fail(EPERM) : syscall(SYS_fchmodat, AT_FDCWD, path, mode); }

int chown(const char *path, uid_t user, gid_t group) {
    return is_mounted(path) ? fail(EPERM) : fchownat(AT_FDCWD, path, user, group, 0);
}
