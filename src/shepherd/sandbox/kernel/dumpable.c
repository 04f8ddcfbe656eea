/* Preloaded into commands with rename.c. It keeps programs from what CRIU cannot bring back without root.
 *
 * It also loads in images, so it calls only what musl and every old glibc have.
 */
#define _GNU_SOURCE
#undef _FORTIFY_SOURCE
#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <semaphore.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/shm.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

/* CRIU does not restore memory protection keys, and V8 dies when it next uses its own. Many processors have none. */
int pkey_alloc(unsigned flags, unsigned rights) {
    errno = ENOSPC;
    return -1;
}

/* CRIU cannot dump an io_uring. libuv, and so Node 22 and later, asks for one through syscall(), and does
 * as well without: Docker refuses it too. Programs that depend on it use liburing, which does not come here. */
#if defined(__x86_64__) || defined(__aarch64__)
#define IO_URING_SETUP 425

long syscall(long number, ...) {
    long a[6], result = number == SYS_pkey_alloc ? -ENOSPC : -ENOSYS;
    va_list rest;
    va_start(rest, number);
    for (int i = 0; i < 6; i++) a[i] = va_arg(rest, long);
    va_end(rest);
    if (number != IO_URING_SETUP && number != SYS_pkey_alloc) {
#ifdef __x86_64__
        register long r10 __asm__("r10") = a[3], r8 __asm__("r8") = a[4], r9 __asm__("r9") = a[5];
        __asm__ volatile("syscall" : "=a"(result) : "a"(number), "D"(a[0]), "S"(a[1]), "d"(a[2]), "r"(r10), "r"(r8), "r"(r9)
                         : "rcx", "r11", "memory");
#else
        register long x8 __asm__("x8") = number, x0 __asm__("x0") = a[0], x1 __asm__("x1") = a[1], x2 __asm__("x2") = a[2],
                         x3 __asm__("x3") = a[3], x4 __asm__("x4") = a[4], x5 __asm__("x5") = a[5];
        __asm__ volatile("svc 0" : "+r"(x0) : "r"(x8), "r"(x1), "r"(x2), "r"(x3), "r"(x4), "r"(x5) : "memory");
        result = x0;
#endif
    }
    if ((unsigned long)result <= -4096UL) return result;
    errno = -result;
    return -1;
}

/* CRIU cannot dump the mapping of a file that has no name. So in a run, the files below are renamed where they
 * would be removed. volatile.py removes them once no process maps them. */
#define GONE "/dev/shm/.shepherd-gone-"
#define PAGE 4096

static int fail(int error) {
    errno = error;
    return -1;
}

static int in_run(void) { return access("/.shepherd/rename.so", F_OK) == 0; }

static int look(const char *path, struct statx *found) {
    return syscall(SYS_statx, AT_FDCWD, path, AT_SYMLINK_NOFOLLOW, STATX_BASIC_STATS, found);
}

static int retire(const char *path) {
    struct statx found;
    char gone[64];
    if (!in_run() || look(path, &found)) return unlink(path);
    snprintf(gone, sizeof gone, GONE "%llu", (unsigned long long)found.stx_ino);
    return syscall(SYS_renameat2, AT_FDCWD, path, AT_FDCWD, gone, 0);
}

/* Named semaphores, as Python's multiprocessing uses them. The files are as glibc's, which maps a new one
 * under a temporary name and then removes that name. */
extern int unversioned_sem_init(sem_t *, int, unsigned) __attribute__((weak));
__asm__(".symver unversioned_sem_init, sem_init@");

static int semaphore_path(const char *name, char path[PATH_MAX]) {
    while (*name == '/') name++;
    if (!*name || strchr(name, '/')) return fail(EINVAL);
    return snprintf(path, PATH_MAX, "/dev/shm/sem.%s", name) < PATH_MAX ? 0 : fail(ENAMETOOLONG);
}

static int new_semaphore(const char *path, mode_t mode, unsigned value) {
    sem_t first = {0};
    char spare[64];
    if (!unversioned_sem_init) return fail(ENOSYS);
    if (unversioned_sem_init(&first, 1, value)) return -1;
    snprintf(spare, sizeof spare, "/dev/shm/.shepherd-new-%ld-%p", syscall(SYS_gettid), (void *)spare);
    int fd = open(spare, O_RDWR | O_CREAT | O_EXCL | O_CLOEXEC, mode);
    if (fd < 0) return errno == EEXIST ? fail(EAGAIN) : -1;
    if (write(fd, &first, sizeof first) == sizeof first &&
        syscall(SYS_renameat2, AT_FDCWD, spare, AT_FDCWD, path, RENAME_NOREPLACE) == 0)
        return fd;
    int error = errno;
    unlink(spare);
    close(fd);
    return fail(error);
}

sem_t *sem_open(const char *name, int flags, ...) {
    char path[PATH_MAX];
    va_list rest;
    va_start(rest, flags);
    mode_t mode = flags & O_CREAT ? va_arg(rest, mode_t) : 0;
    unsigned value = flags & O_CREAT ? va_arg(rest, unsigned) : 0;
    va_end(rest);
    if (semaphore_path(name, path)) return SEM_FAILED;
    int fd, only_new = (flags & O_CREAT) && (flags & O_EXCL);
    do {
        fd = only_new ? fail(ENOENT) : open(path, O_RDWR | O_NOFOLLOW | O_CLOEXEC);
        if (fd < 0 && errno == ENOENT && (flags & O_CREAT)) fd = new_semaphore(path, mode, value);
    } while (fd < 0 && errno == EEXIST && !only_new);
    if (fd < 0) return SEM_FAILED;
    void *mapped = mmap(NULL, sizeof(sem_t), PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
    close(fd);
    return mapped == MAP_FAILED ? SEM_FAILED : mapped;
}

int sem_close(sem_t *semaphore) { return munmap(semaphore, sizeof *semaphore); }

int sem_unlink(const char *name) {
    char path[PATH_MAX];
    return semaphore_path(name, path) ? fail(ENOENT) : retire(path);
}

/* CRIU cannot dump System V shared memory without root. PostgreSQL has one tiny segment, only to count who is
 * attached. Such a segment (named, made exclusively, a page at most) is a file here. All others are the kernel's. */
#define OURS 0x40000000
static void *attached[16];

static int find_segment(int id, char path[64], struct statx *found) {
    snprintf(path, 64, "/dev/shm/.shepherd-sysv-%d", id);
    return id >= OURS && look(path, found) == 0;
}

int shmget(key_t key, size_t size, int flags) {
    char path[64];
    struct statx found;
    int id = OURS | (key & (OURS - 1)), only_new = (flags & IPC_CREAT) && (flags & IPC_EXCL);
    if (key != IPC_PRIVATE && find_segment(id, path, &found))
        return only_new ? fail(EEXIST) : size > found.stx_size ? fail(EINVAL) : id;
    if (key == IPC_PRIVATE || !only_new || !size || size > PAGE || !in_run() || syscall(SYS_shmget, key, 0, 0) >= 0)
        return syscall(SYS_shmget, key, size, flags);
    int fd = open(path, O_RDWR | O_CREAT | O_EXCL | O_CLOEXEC, 0600);
    if (fd < 0) return -1;
    int failed = fchmod(fd, flags & 0777) || ftruncate(fd, size);
    close(fd);
    return failed ? fail(ENOMEM) : id;
}

void *shmat(int id, const void *address, int flags) {
    char path[64];
    struct statx found;
    if (!find_segment(id, path, &found)) return (void *)syscall(SYS_shmat, id, address, flags);
    int fd = open(path, (flags & SHM_RDONLY ? O_RDONLY : O_RDWR) | O_CLOEXEC);
    if (fd < 0) return MAP_FAILED;
    int access = flags & SHM_RDONLY ? PROT_READ : PROT_READ | PROT_WRITE;
    void *mapped = mmap((void *)address, PAGE, access, MAP_SHARED | (address ? MAP_FIXED_NOREPLACE : 0), fd, 0);
    close(fd);
    for (int i = 0; mapped != MAP_FAILED && i < 16 && !__sync_bool_compare_and_swap(&attached[i], NULL, mapped);) i++;
    return mapped;
}

int shmdt(const void *address) {
    for (int i = 0; address && i < 16; i++)
        if (__sync_bool_compare_and_swap(&attached[i], (void *)address, NULL)) return munmap((void *)address, PAGE);
    return syscall(SYS_shmdt, address);
}

/* PostgreSQL ends its segment with the device and inode of its data directory, and takes one with others for a
 * stranger's. In a fork that directory has new numbers. It is the working directory of every process attached. */
#define POSTGRES_MAGIC 679834894

static void renumber(const char *path, const char *process) {
    char name[300];
    unsigned long header[8];
    struct statx found;
    snprintf(name, sizeof name, "/proc/%s/cwd/.", process);
    int fd = look(name, &found) ? -1 : open(path, O_RDWR | O_CLOEXEC);
    if (fd < 0) return;
    long size = read(fd, header, sizeof header);
    if (size >= 32 && size < (long)sizeof header && (unsigned)header[0] == POSTGRES_MAGIC) {
        unsigned long major = found.stx_dev_major, minor = found.stx_dev_minor;
        unsigned long numbers[2] = {(minor & 0xff) | major << 8 | (minor & ~0xffUL) << 12, found.stx_ino};
        syscall(SYS_pwrite64, fd, numbers, sizeof numbers, size - sizeof numbers);
    }
    close(fd);
}

static int count_mappings(const char *path) {
    char name[300], line[PATH_MAX + 128];
    int count = 0;
    DIR *processes = opendir("/proc");
    for (struct dirent *item; processes && (item = readdir(processes));) {
        snprintf(name, sizeof name, "/proc/%s/maps", item->d_name);
        FILE *maps = item->d_name[0] >= '1' && item->d_name[0] <= '9' ? fopen(name, "re") : NULL;
        while (maps && fgets(line, sizeof line, maps))
            if (strstr(line, path) && !count++) renumber(path, item->d_name);
        if (maps) fclose(maps);
    }
    if (processes) closedir(processes);
    return count;
}

int shmctl(int id, int command, struct shmid_ds *status) {
    char path[64];
    struct statx found;
    if (!find_segment(id, path, &found)) return syscall(SYS_shmctl, id, command, status);
    if (command == IPC_RMID) return retire(path);
    if (command == IPC_SET) return chmod(path, status->shm_perm.mode & 0777);
    if (command != IPC_STAT) return command == SHM_LOCK || command == SHM_UNLOCK ? 0 : fail(EINVAL);
    *status = (struct shmid_ds){.shm_segsz = found.stx_size, .shm_ctime = found.stx_ctime.tv_sec};
    status->shm_perm.uid = status->shm_perm.cuid = found.stx_uid;
    status->shm_perm.gid = status->shm_perm.cgid = found.stx_gid;
    status->shm_perm.mode = found.stx_mode & 0777;
    status->shm_nattch = count_mappings(path);
    return 0;
}
#endif
