/* The system calls for many small files, made in one call from Python and so without its lock. See native.py. */

#define _GNU_SOURCE
#define _FILE_OFFSET_BITS 64
#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#define SECOND 1000000000
#define LATEST 9000000000LL /* Seconds. Nanoseconds much past this do not fit in 64 bits. */

struct status { int64_t signature, mode, size, mtime, ctime, uid, gid; };
struct attributes { int64_t mode, size, mtime, uid, gid; };
struct buffer { char *data; size_t used, room; };

static int append(struct buffer *to, const void *data, size_t size) {
    if (to->used + size > to->room) {
        char *larger = realloc(to->data, to->room = 2 * (to->used + size) + 4096);
        if (!larger) return -1;
        to->data = larger;
    }
    memcpy(to->data + to->used, data, size);
    to->used += size;
    return 0;
}

static int fits(struct timespec time) { return time.tv_sec > -LATEST && time.tv_sec < LATEST; }
static int64_t nanoseconds(struct timespec time) { return (int64_t)time.tv_sec * SECOND + time.tv_nsec; }

/* A directory, or anything out of the ordinary, gets only the signature -1, and Python looks at it. */
static struct status look(int directory, const struct dirent *item) {
    struct stat found;
    if (item->d_type == DT_DIR || fstatat(directory, item->d_name, &found, AT_SYMLINK_NOFOLLOW) || S_ISDIR(found.st_mode) ||
        !fits(found.st_mtim) || !fits(found.st_ctim))
        return (struct status){.signature = -1};
    int64_t mtime = nanoseconds(found.st_mtim), ctime = nanoseconds(found.st_ctim);
    uint64_t sum = found.st_ino * 0x9E3779B97F4A7C15ULL + ctime * 0xC2B2AE3D27D4EB4FULL + mtime * 0x165667B19E3779F9ULL +
                   found.st_size * 0x85EBCA77C2B2AE63ULL + found.st_mode;
    return (struct status){sum & INT64_MAX, found.st_mode, found.st_size, mtime, ctime, found.st_uid, found.st_gid};
}

/* Gives a status for each name and then the names, for the caller to free. `sizes` gets the bytes of each part. */
char *survey(const char *path, size_t sizes[2]) {
    DIR *directory = opendir(path);
    if (!directory) return NULL;
    struct buffer found = {0}, names = {0};
    struct dirent *item;
    int failed = 0;
    while (!failed && (errno = 0, item = readdir(directory))) {
        if (!strcmp(item->d_name, ".") || !strcmp(item->d_name, "..")) continue;
        struct status status = look(dirfd(directory), item);
        failed = append(&found, &status, sizeof status) || append(&names, item->d_name, strlen(item->d_name) + 1);
    }
    sizes[0] = found.used, sizes[1] = names.used;
    failed = failed || errno || append(&names, "", 1) || append(&found, names.data, names.used);
    closedir(directory);
    free(names.data);
    if (!failed) return found.data;
    free(found.data);
    return NULL;
}

void release(char *surveyed) { free(surveyed); }

/* Reads files end to end into `out`, which has a byte to spare. Gives how many in a row had the expected size. */
size_t read_files(const char *path, size_t count, const char *name, const int64_t *sizes, char *out) {
    int directory = open(path, O_PATH | O_DIRECTORY | O_CLOEXEC);
    if (directory < 0) return 0;
    size_t done = 0;
    for (; done < count; out += sizes[done++], name += strlen(name) + 1) {
        int fd = openat(directory, name, O_RDONLY | O_NOFOLLOW | O_NONBLOCK | O_CLOEXEC);
        if (fd < 0) break;
        ssize_t size = read(fd, out, sizes[done] + 1);
        close(fd);
        if (size != sizes[done]) break;
    }
    close(directory);
    return done;
}

static int write_file(int directory, const char *name, const struct attributes *file, const char *data, int as_root) {
    int fd = openat(directory, name, O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0600);
    if (fd < 0) return -1;
    struct timespec time = {file->mtime / SECOND, file->mtime % SECOND};
    if (time.tv_nsec < 0) time.tv_sec--, time.tv_nsec += SECOND;
    int failed = (file->size && write(fd, data, file->size) != file->size) ||
                 (as_root && (file->uid || file->gid) && fchown(fd, file->uid, file->gid)) || fchmod(fd, file->mode) ||
                 futimens(fd, (struct timespec[]){time, time});
    if (!(close(fd) | failed)) return 0;
    unlinkat(directory, name, 0);
    return -1;
}

/* Makes new files, whose contents lie end to end in `data`. Gives how many in a row were made. */
size_t write_files(size_t count, const char *path, const struct attributes *files, const char *data) {
    int directory = -1, as_root = geteuid() == 0;
    char *parent = NULL;
    size_t done = 0;
    for (; done < count; data += files[done++].size, path += strlen(path) + 1) {
        const char *slash = strrchr(path, '/');
        if (!slash) break;
        size_t length = slash + 1 - path;
        if (!parent || strlen(parent) != length || memcmp(parent, path, length)) {
            if (directory >= 0) close(directory);
            free(parent);
            directory = (parent = strndup(path, length)) ? open(parent, O_PATH | O_DIRECTORY | O_CLOEXEC) : -1;
        }
        if (directory < 0 || write_file(directory, slash + 1, &files[done], data, as_root)) break;
    }
    if (directory >= 0) close(directory);
    free(parent);
    return done;
}
