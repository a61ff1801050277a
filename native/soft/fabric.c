/* Finding, making and mapping a fabric's directory. */
#include "host/host.h"

#include <fcntl.h>
#include <ftw.h>
#include <stdio.h>
#include <sys/file.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

/* "ibpysof" and a version, which changes with any layout in shared memory. */
#define MAGIC UINT64_C(0x69627079736f6606)
#define FABRIC_FILE "fabric"
#define DEFAULT_FABRIC "default"

enum {
    DEFAULT_PORTS = 2,
    HOME_NAMES = 16,
    FIRST_NUMBER = 32, /* Leaves 127.0.0.0/16 alone. The last number holds the broadcast address. */
    INCARNATIONS = 1 << 10,
    TREE_DEPTH = 16,
};

/* Inside a user namespace everyone may be root, so the home is named for the ID outside. */
static unsigned outer_uid(void)
{
    unsigned uid = geteuid(), inside, outside, count;
    FILE *map = fopen("/proc/self/uid_map", "re");
    if (!map)
        return uid;
    while (fscanf(map, "%u %u %u", &inside, &outside, &count) == 3)
        if (uid >= inside && uid - inside < count) {
            uid = outside + (uid - inside);
            break;
        }
    fclose(map);
    return uid;
}

static bool is_private_directory(const struct stat *status)
{
    return S_ISDIR(status->st_mode) && status->st_uid == geteuid() && !(status->st_mode & 077);
}

/* The directory that holds this user's fabrics. A name that someone else took is passed over. */
int fabric_home(char path[PATH_MAX])
{
    const char *parent = access("/dev/shm", W_OK) ? "/tmp" : "/dev/shm";
    unsigned uid = outer_uid();
    for (int attempt = 0; attempt < HOME_NAMES; attempt++) {
        struct stat status;
        snprintf(path, PATH_MAX, "%s/ibpy-soft-%u.%d", parent, uid, attempt);
        if (mkdir(path, 0700) && errno != EEXIST)
            return errno;
        if (!lstat(path, &status) && is_private_directory(&status))
            return 0;
    }
    return EACCES;
}

/* The fabric that this process is meant to be on. */
int fabric_locate(char path[PATH_MAX])
{
    const char *chosen = host_fabric_path();
    if (chosen) {
        if (realpath(chosen, path))
            return 0;
        int error = errno;
        snprintf(path, PATH_MAX, "%s", chosen);
        return error;
    }
    int error = fabric_home(path);
    if (error)
        return error;
    strcat(path, "/" DEFAULT_FABRIC);
    return mkdir(path, 0700) && errno != EEXIST ? errno : 0;
}

static struct shared_fabric *map_file(int directory, int flags, size_t reserve)
{
    int file = openat(directory, FABRIC_FILE, O_RDWR | O_CLOEXEC | O_NOFOLLOW | flags, 0600);
    if (file < 0)
        return NULL;
    struct stat status;
    void *memory = MAP_FAILED;
    /* Touching a page that a full file system cannot supply would raise SIGBUS. */
    int error = reserve ? posix_fallocate(file, 0, reserve) : 0;
    if (!error && reserve && ftruncate(file, sizeof(struct shared_fabric)))
        error = errno;
    if (!error && (fstat(file, &status) || status.st_size != sizeof(struct shared_fabric)))
        error = EPROTO;
    if (!error) {
        memory = mmap(NULL, status.st_size, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
        error = errno;
    }
    close(file);
    return memory == MAP_FAILED ? null_with_errno(error) : memory;
}

/* Takes no lock. Returns NULL unless it is a fabric of this version. */
struct shared_fabric *fabric_map_to_read(const char *path, void *in_place_of)
{
    char name[PATH_MAX];
    snprintf(name, sizeof name, "%s/" FABRIC_FILE, path);
    int file = open(name, O_RDONLY | O_CLOEXEC | O_NOFOLLOW);
    if (file < 0)
        return NULL;
    struct stat status;
    uint64_t magic;
    void *memory = MAP_FAILED;
    if (!fstat(file, &status) && status.st_size == sizeof(struct shared_fabric) &&
        pread(file, &magic, sizeof magic, 0) == sizeof magic && magic == MAGIC)
        memory = mmap(in_place_of, status.st_size, PROT_READ,
                      MAP_SHARED | (in_place_of ? MAP_FIXED : 0), file, 0);
    close(file);
    return memory == MAP_FAILED ? NULL : memory;
}

static int remove_below_top(const char *path, UNUSED const struct stat *status, UNUSED int type,
                            struct FTW *place)
{
    if (place->level)
        remove(path);
    return 0;
}

static void empty_directory(const char *path)
{
    nftw(path, remove_below_top, TREE_DEPTH, FTW_DEPTH | FTW_PHYS);
}

void remove_tree(const char *path)
{
    empty_directory(path);
    rmdir(path);
}

int fabric_create(const char *path, const struct port_settings *ports, unsigned count,
                  const char *default_host)
{
    if (count < 1 || count > MAX_PORTS)
        return EINVAL;
    int directory = open(path, O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    if (directory < 0)
        return errno;
    size_t used = offsetof(struct shared_fabric, ports) + count * sizeof(struct shared_port);
    struct shared_fabric *shared = map_file(directory, O_CREAT | O_EXCL, used);
    struct stat status;
    int error = shared && !fstat(directory, &status) ? 0 : errno;
    close(directory);
    if (error)
        return error;
    /* tmpfs numbers its inodes in sequence, so fabrics that exist together hardly ever collide. */
    shared->number = FIRST_NUMBER + status.st_ino % (FABRIC_NUMBERS - 1 - FIRST_NUMBER);
    for (unsigned port = 0; port < count; port++) {
        shared->ports[port].settings[0] = ports[port];
        shared->ports[port].settings[0].incarnation = shared->number * INCARNATIONS;
    }
    routes_record_machine(shared);
    snprintf(shared->default_host, HOST_NAME, "%s", default_host);
    shared->port_count = count;
    shared->magic = MAGIC;
    munmap(shared, sizeof *shared);
    return 0;
}

static bool is_default_fabric(const char *path)
{
    char home[PATH_MAX];
    const char *name = strrchr(path, '/');
    return name && !strcmp(name + 1, DEFAULT_FABRIC) && !fabric_home(home) &&
           strlen(home) == (size_t)(name - path) && !strncmp(home, path, name - path);
}

/* The first process to attach resets the default fabric, so that no fault outlives its users. */
static int renew_default_fabric(const char *path)
{
    empty_directory(path);
    struct port_settings ports[DEFAULT_PORTS];
    for (unsigned port = 0; port < DEFAULT_PORTS; port++)
        port_defaults(port, &ports[port]);
    return fabric_create(path, ports, DEFAULT_PORTS, "");
}

static int try_attach(struct fabric *fabric, const char *path, bool renewable)
{
    struct stat status;
    int error;
    fabric->directory = open(path, O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    if (fabric->directory < 0 || fstat(fabric->directory, &status))
        return errno;
    if (!is_private_directory(&status))
        return EACCES;
    if (renewable && !flock(fabric->directory, LOCK_EX | LOCK_NB) &&
        (error = renew_default_fabric(path)))
        return error;
    while (flock(fabric->directory, LOCK_SH))
        if (errno != EINTR)
            return errno;
    if (!(fabric->shared = map_file(fabric->directory, 0, 0)))
        return errno;
    if (fabric->shared->magic != MAGIC || fabric->shared->port_count > MAX_PORTS)
        return EPROTO;
    /* Not the descriptor that was mapped: a forked child's mapping would keep its locks alive. */
    fabric->file = openat(fabric->directory, FABRIC_FILE, O_RDWR | O_CLOEXEC | O_NOFOLLOW);
    return fabric->file < 0 ? errno : 0;
}

int fabric_attach(struct fabric *fabric, const char *path)
{
    bool renewable = is_default_fabric(path);
    /* More attempts only in case another process was killed while it renewed the fabric. */
    for (int attempts = renewable ? 3 : 1;; usleep(1000)) {
        *fabric = (struct fabric){.directory = -1, .file = -1};
        int error = try_attach(fabric, path, renewable);
        if (error)
            fabric_detach(fabric);
        if (!error || !--attempts)
            return error;
    }
}

/* Gives up every lock and keeps the mapping. */
void fabric_close_files(struct fabric *fabric)
{
    if (fabric->file >= 0)
        close(fabric->file);
    if (fabric->directory >= 0)
        close(fabric->directory);
    fabric->directory = fabric->file = -1;
}

void fabric_detach(struct fabric *fabric)
{
    if (fabric->shared)
        munmap(fabric->shared, sizeof *fabric->shared);
    fabric->shared = NULL;
    fabric_close_files(fabric);
}
