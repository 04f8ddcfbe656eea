/* Preloaded into commands, so that they can rename any directory, and be restarted (see the end).
 *
 * An overlay that was mounted in a user namespace refuses, with EXDEV, to rename a directory that a
 * lower layer holds. This rebuilds such a directory in the upper layer, and renames it again.
 * It also loads in images, so it calls only what musl and every old glibc have.
 */
#define _GNU_SOURCE
#undef _FORTIFY_SOURCE
#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <stdio.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/statfs.h>
#include <sys/syscall.h>
#include <unistd.h>

#define OVERLAY_MAGIC 0x794c7630

static int move(int from, const char *old, int to, const char *new, unsigned flags) {
    return syscall(SYS_renameat2, from, old, to, new, flags);
}

static int look(int at, const char *path, int flags, struct statx *found) {
    return syscall(SYS_statx, at, path, flags, STATX_BASIC_STATS | STATX_MNT_ID, found);
}

/* Open the directory that holds `path`, and leave the last part of the path in `name`. */
static int open_parent(int at, const char *path, char name[PATH_MAX]) {
    char copy[PATH_MAX];
    size_t length = snprintf(copy, sizeof copy, "%s", path);
    while (length > 1 && length < sizeof copy && copy[length - 1] == '/') copy[--length] = 0;
    char *slash = strrchr(copy, '/');
    strcpy(name, slash ? slash + 1 : copy);
    if (slash) slash[1] = 0;
    return openat(at, slash ? copy : ".", O_PATH | O_DIRECTORY | O_CLOEXEC);
}

static int same_overlay(int a, int b) {
    struct statfs kind;
    struct statx x, y;
    return fstatfs(a, &kind) == 0 && kind.f_type == OVERLAY_MAGIC &&
           look(a, "", AT_EMPTY_PATH, &x) == 0 && look(b, "", AT_EMPTY_PATH, &y) == 0 && x.stx_mnt_id == y.stx_mnt_id;
}

/* Move a directory by making it anew and moving all that it holds. A failure moves it all back. */
static int carry(int from, const char *old, int to, const char *new, int undoing) {
    struct statx was;
    if (look(from, old, AT_SYMLINK_NOFOLLOW, &was) || !S_ISDIR(was.stx_mode)) return -1;
    if (mkdirat(to, new, 0700) && !undoing) return -1;
    if (~was.stx_mode & 0700) fchmodat(from, old, was.stx_mode | 0700, 0);
    int source = openat(from, old, O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    int target = openat(to, new, O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    DIR *listing = source < 0 ? NULL : fdopendir(source);
    int failed = !listing || target < 0;
    for (struct dirent *item; !failed && (item = readdir(listing));) {
        const char *name = item->d_name;
        if (strcmp(name, ".") && strcmp(name, "..") && move(source, name, target, name, 0))
            failed = errno != EXDEV || carry(source, name, target, name, 0);
    }
    if (target >= 0) {
        if (fchown(target, was.stx_uid, was.stx_gid)) errno = 0; /* Only root may, and only root needs to. */
        fchmod(target, was.stx_mode);
        futimens(target, (struct timespec[]){{0, UTIME_OMIT}, {was.stx_mtime.tv_sec, was.stx_mtime.tv_nsec}});
        close(target);
    }
    if (listing) closedir(listing);
    if (!failed && unlinkat(from, old, AT_REMOVEDIR) == 0) return 0;
    if (!undoing) carry(to, new, from, old, 1);
    return -1;
}

int renameat2(int from, const char *old, int to, const char *new, unsigned flags) {
    int result = move(from, old, to, new, flags);
    if (result == 0 || errno != EXDEV) return result;
    char name[PATH_MAX], other[PATH_MAX], spare[48];
    int here = open_parent(from, old, name), there = open_parent(to, new, other);
    snprintf(spare, sizeof spare, ".renaming-%ld", syscall(SYS_gettid));
    int lifted = here >= 0 && there >= 0 && same_overlay(here, there) && carry(here, name, here, spare, 0) == 0 &&
                 move(here, spare, here, name, 0) == 0;
    if (here >= 0) close(here);
    if (there >= 0) close(there);
    errno = EXDEV;
    return lifted ? move(from, old, to, new, flags) : -1;
}

int renameat(int from, const char *old, int to, const char *new) { return renameat2(from, old, to, new, 0); }

int rename(const char *old, const char *new) { return renameat2(AT_FDCWD, old, AT_FDCWD, new, 0); }

/* Servers overwrite their argv and environment with a title. To restart one, procfs.py reads this copy:
 * a mark, argc, the directory, each argument and each variable, with a NUL after each. */
static char origin[32768] __attribute__((used)) = "-";

__attribute__((constructor)) static void keep_origin(int argc, char **argv, char **envp) {
    if (!envp || envp != environ || argv + argc + 1 != envp) return; /* musl passes none of them. */
    char *at = origin + sprintf(origin, "-hepherd origin:%d", argc) + 1, *end = origin + sizeof origin - 1;
    if (!getcwd(at, PATH_MAX)) return;
    at += strlen(at) + 1;
    for (char **word = argv; word < envp || *word; word++) {
        size_t size = *word ? strlen(*word) + 1 : 0;
        if (size > (size_t)(end - at)) return;
        if (size) at = (char *)memmove(at, *word, size) + size;
    }
    origin[0] = 's'; /* Only a whole copy has the mark. */
}
