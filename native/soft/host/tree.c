/* The tree of files that stands for the fabric's part of /dev and /sys.
 *
 * Directories must be real, for readdir, chdir and openat. So the first process to look builds the
 * tree in the fabric's directory, with an empty placeholder for each attribute. When a placeholder
 * is opened, its descriptor is replaced by a file in memory that holds the current value.
 *
 * A tree never changes. Its name is a hash of what decides its shape, so a process on another
 * simulated host, or one that looks after a device has been removed, finds or builds another.
 */
#include "host.h"

#include <dirent.h>
#include <fcntl.h>
#include <inttypes.h>
#include <stdio.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#define TREE_PREFIX "/host-"

enum { ATTRIBUTE_BYTES = 4096, ATTRIBUTE_MODE = 0444 };

static int populate(const char *path, const struct shared_fabric *shared)
{
    int root = open(path, O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    if (root < 0)
        return errno;
    int file = openat(root, PLACEHOLDER, O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0600);
    bool failed = file < 0 || ftruncate(file, ATTRIBUTE_BYTES) || fchmod(file, ATTRIBUTE_MODE);
    int error = failed ? errno : sysfs_populate(root, shared);
    if (file >= 0)
        close(file);
    close(root);
    return error;
}

static uint64_t shape_of(const struct shared_fabric *shared)
{
    uint64_t hash = HASH_SEED;
    EACH_DEVICE (device, shared) {
        unsigned shape[] = {device.number, pkey_table_length(device.settings)};
        hash = hash_bytes(hash, shape, sizeof shape);
    }
    return hash;
}

/* The directory that stands for "/". Of several processes that build it at once, one wins. */
int tree_root(char path[PATH_MAX])
{
    const struct shared_fabric *shared = host_fabric();
    if (!shared)
        return ENOENT;
    char unfinished[PATH_MAX];
    uint64_t shape = shape_of(shared);
    snprintf(path, PATH_MAX, "%s" TREE_PREFIX "%" PRIx64, host_fabric_path(), shape);
    if (!access(path, F_OK))
        return 0;
    if (snprintf(unfinished, sizeof unfinished, "%s.XXXXXX", path) >= PATH_MAX)
        return ENAMETOOLONG;
    if (!mkdtemp(unfinished))
        return errno;
    int error = populate(unfinished, shared);
    bool changed = shape_of(shared) != shape;
    if (error || changed || rename(unfinished, path))
        remove_tree(unfinished);
    return changed ? tree_root(path) : error;
}

static int add_link(const char *directory, const char *parent, const char *name)
{
    char path[PATH_MAX], target[sizeof ".." INTERFACES "/" + NAME_MAX];
    snprintf(target, sizeof target, "%s/%s", parent, name);
    if (snprintf(path, sizeof path, "%s/%s", directory, name) >= PATH_MAX)
        return ENAMETOOLONG;
    return symlink(target, path) && errno != EEXIST ? errno : 0;
}

/* A directory to list in place of /sys/class/net, with links to the machine's interfaces and the
 * fabric's. There is one for each set of names, and whoever needs it completes it. */
int tree_interface_list(char path[PATH_MAX])
{
    struct dirent **real;
    const struct shared_fabric *shared = host_fabric_if_in_its_namespace();
    int error = shared ? tree_root(path) : ENOENT;
    int count = error ? 0 : scandirat(AT_FDCWD, INTERFACES, &real, NULL, NULL);
    if (count <= 0)
        return error ? error : ENOENT;
    uint64_t hash = HASH_SEED;
    for (int i = 0; i < count; i++)
        hash = hash_bytes(hash, real[i]->d_name, strlen(real[i]->d_name) + 1);
    size_t root = strlen(path);
    snprintf(path + root, PATH_MAX - root, "/net-%" PRIx64, hash);
    mkdir(path, 0755);
    for (int i = 0; i < count; free(real[i++]))
        if (!error && real[i]->d_type == DT_LNK)
            error = add_link(path, INTERFACES, real[i]->d_name);
    free(real);
    EACH_DEVICE (device, shared)
        error = error ? error : add_link(path, ".." INTERFACES, device.netdev.name);
    return error;
}

/* The path of a placeholder within its tree, or NULL if the file is something else. */
static const char *placeholder_path(int file, char path[PATH_MAX])
{
    struct stat status;
    if (fstat(file, &status) || status.st_mode != (S_IFREG | ATTRIBUTE_MODE) || status.st_nlink < 2)
        return NULL;
    char link[sizeof "/proc/self/fd/-2147483648"];
    snprintf(link, sizeof link, "/proc/self/fd/%d", file);
    ssize_t length = readlink(link, path, PATH_MAX - 1);
    path[MAX(length, 0)] = 0;
    const char *inside = strstr(path, "/sys/class/");
    return inside && strstr(path, TREE_PREFIX) ? inside + 1 : NULL;
}

/* If `file` was opened on a placeholder, with these flags, puts the attribute in its place. */
int tree_fill(int file, int flags)
{
    char path[PATH_MAX], value[MAX_ATTRIBUTE];
    const char *attribute;
    if (flags & (O_PATH | O_DIRECTORY) || !(attribute = placeholder_path(file, path)))
        return 0;
    if ((flags & O_ACCMODE) != O_RDONLY)
        return EACCES;
    int error = sysfs_read(attribute, value);
    if (error)
        return error;
    int contents = memfd_create("sysfs", MFD_CLOEXEC);
    if (contents < 0)
        return errno;
    bool failed = pwrite(contents, value, strlen(value), 0) < 0 ||
                  dup3(contents, file, flags & O_CLOEXEC) < 0;
    error = failed ? errno : 0;
    close(contents);
    return error;
}
