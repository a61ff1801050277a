/* The calls that take a path. One in the fabric's part of /dev or /sys is redirected to its tree.
 */
#include "host.h"

#include <dirent.h>
#include <dlfcn.h>
#include <fcntl.h>
#include <glob.h>
#include <stdarg.h>
#include <stdio.h>
#include <sys/stat.h>
#include <unistd.h>

#define NODES "/dev/infiniband"
#define DEVICES "/sys/class/infiniband"

enum { MAX_PATH = 256 }; /* No longer path is the fabric's. */

static bool has_prefix(const char *text, const char *prefix)
{
    return !strncmp(text, prefix, strlen(prefix));
}

static bool is_within(const char *path, const char *directory)
{
    return has_prefix(path, directory) && strchr("/", path[strlen(directory)]);
}

/* ibsim's libumad2sim comes after this library, and serves the device ibsim0 and all of umad. */
static bool beside_ibsim;

__attribute__((constructor)) static void look_for_ibsim(void)
{
    if (!(beside_ibsim = dlsym(RTLD_NEXT, "sim_client_init")))
        dlerror();
}

static bool is_fabric_path(const char *path)
{
    static const char *const ours[] = {
        NODES, DEVICES, DEVICES "_verbs", DEVICES "_mad", "/sys/class/misc/rdma_cm",
    };
    static const char *const ibsims[] = {
        NODES "/umad",
        NODES "/issm",
        DEVICES "/ibsim",
        DEVICES "_mad",
    };
    for (size_t i = 0; beside_ibsim && i < LENGTH(ibsims); i++)
        if (has_prefix(path, ibsims[i]))
            return false;
    for (size_t i = 0; i < LENGTH(ours); i++)
        if (is_within(path, ours[i]))
            return true;
    char name[IFNAMSIZ];
    struct host_device device;
    return sscanf(path, INTERFACES "/%15[^/]", name) == 1 && host_find_netdev(name, 0, &device);
}

/* Drops "//", "." and "..". Returns whether the path enters the fabric's part on the way. */
static bool normalize(const char *path, char normal[MAX_PATH])
{
    bool entered = false;
    char *end = normal;
    *end = 0;
    for (size_t length; *(path += strspn(path, "/")); path += length) {
        length = strcspn(path, "/");
        if (length == 2 && has_prefix(path, "..")) {
            end = end > normal ? strrchr(normal, '/') : end;
        } else if (length != 1 || *path != '.') {
            *end++ = '/';
            end = mempcpy(end, path, length);
        }
        *end = 0;
        entered = entered || is_fabric_path(normal);
    }
    if (end == normal)
        strcpy(normal, "/");
    return entered;
}

struct lookup {
    const char *path;      /* What to pass on. */
    char normal[MAX_PATH]; /* Empty unless the path is the fabric's. */
    char redirected[PATH_MAX];
};

/* Returns false, with errno set, if the path is the fabric's and its tree cannot be had. */
static bool look_up(struct lookup *lookup, const char *path)
{
    lookup->path = path;
    bool candidate = path && *path == '/' && strnlen(path, MAX_PATH) < MAX_PATH &&
                     (strstr(path, "dev/") || strstr(path, "sys/")) && host_fabric_path();
    if (!candidate || !normalize(path, lookup->normal)) {
        *lookup->normal = 0;
        return true;
    }
    lookup->path = lookup->redirected;
    if (!is_fabric_path(lookup->normal)) {
        strcpy(lookup->redirected, lookup->normal);
        *lookup->normal = 0;
        return true;
    }
    int error = tree_root(lookup->redirected);
    if (!error && strlen(lookup->redirected) + MAX_PATH > PATH_MAX)
        error = ENAMETOOLONG;
    if (error) {
        errno = error;
        return false;
    }
    strcat(lookup->redirected, lookup->normal);
    /* A node is a link to /dev/null, and must be a character device also to lstat. */
    if (has_prefix(lookup->normal, NODES "/") && !access(lookup->redirected, F_OK))
        lookup->path = "/dev/null";
    return true;
}

static bool look_up_to_list(struct lookup *lookup, const char *path)
{
    bool found = look_up(lookup, path);
    /* libibumad takes the first device that it lists, which must remain ibsim's. */
    if (found && beside_ibsim && !strcmp(lookup->normal, DEVICES))
        lookup->path = path;
    bool interfaces = path && (!strcmp(path, INTERFACES) || !strcmp(path, INTERFACES "/"));
    if (interfaces && !tree_interface_list(lookup->redirected))
        lookup->path = lookup->redirected;
    return found;
}

#define REDIRECT(how, result, failure, name, parameters, arguments)                                \
    INTERPOSE(result, name, LIST parameters)                                                       \
    {                                                                                              \
        struct lookup lookup;                                                                      \
        if (!how(&lookup, path))                                                                   \
            return failure;                                                                        \
        path = lookup.path;                                                                        \
        return REAL(name) arguments;                                                               \
    }
#define CALL(name, ...) REDIRECT(look_up, int, -1, name, __VA_ARGS__)
#define READ(name, ...) REDIRECT(look_up, ssize_t, -1, name, __VA_ARGS__)
#define SCAN(name, ...) REDIRECT(look_up_to_list, int, -1, name, __VA_ARGS__)
#define AND_64(kind, name, ...) kind(name, __VA_ARGS__) kind(name##64, __VA_ARGS__)

// clang-format off
AND_64(CALL, stat, (const char *path, void *out), (path, out))
AND_64(CALL, lstat, (const char *path, void *out), (path, out))
AND_64(CALL, statfs, (const char *path, void *out), (path, out))
AND_64(CALL, fstatat, (int at, const char *path, void *out, int flags), (at, path, out, flags))
AND_64(CALL, __xstat, (int abi, const char *path, void *out), (abi, path, out))
AND_64(CALL, __lxstat, (int abi, const char *path, void *out), (abi, path, out))
AND_64(CALL, __fxstatat, (int abi, int at, const char *path, void *out, int flags),
       (abi, at, path, out, flags))
CALL(statx, (int at, const char *path, int flags, unsigned mask, void *out),
     (at, path, flags, mask, out))
CALL(access, (const char *path, int mode), (path, mode))
CALL(eaccess, (const char *path, int mode), (path, mode))
CALL(euidaccess, (const char *path, int mode), (path, mode))
CALL(faccessat, (int at, const char *path, int mode, int flags), (at, path, mode, flags))
CALL(chdir, (const char *path), (path))
READ(readlink, (const char *path, char *out, size_t size), (path, out, size))
READ(__readlink_chk, (const char *path, char *out, size_t size, size_t room),
     (path, out, size, room))
READ(readlinkat, (int at, const char *path, char *out, size_t size), (at, path, out, size))
READ(getxattr, (const char *path, const char *key, void *out, size_t size), (path, key, out, size))
READ(lgetxattr, (const char *path, const char *key, void *out, size_t size), (path, key, out, size))
READ(listxattr, (const char *path, char *out, size_t size), (path, out, size))
READ(llistxattr, (const char *path, char *out, size_t size), (path, out, size))
AND_64(SCAN, scandir, (const char *path, void *out, void *filter, void *compare),
       (path, out, filter, compare))
REDIRECT(look_up_to_list, DIR *, NULL, opendir, (const char *path), (path))
// clang-format on

/* The tree has no links, so a path that exists there resolves to its normal form. */
static char *resolve(const struct lookup *lookup, char *out)
{
    if (access(lookup->path, F_OK))
        return NULL;
    return out ? strcpy(out, lookup->normal) : strdup(lookup->normal);
}

#define RESOLVE(name, parameters, out, call)                                                       \
    INTERPOSE(char *, name, LIST parameters)                                                       \
    {                                                                                              \
        struct lookup lookup;                                                                      \
        if (!look_up(&lookup, path))                                                               \
            return NULL;                                                                           \
        path = lookup.path;                                                                        \
        return *lookup.normal ? resolve(&lookup, out) : call;                                      \
    }

/* Before glibc 2.36, dlsym finds the realpath of old, which cannot allocate its result. */
// clang-format off
RESOLVE(canonicalize_file_name, (const char *path), NULL, REAL(canonicalize_file_name)(path))
RESOLVE(realpath, (const char *path, char *out), out,
        out ? REAL(realpath)(path, out) : REAL(canonicalize_file_name)(path))
RESOLVE(__realpath_chk, (const char *path, char *out, size_t size), out,
        REAL(__realpath_chk)(path, out, size))
// clang-format on

/* Nothing can be made or changed in the tree, not even by root. */
static bool may_open(const struct lookup *lookup, int flags)
{
    if (!*lookup->normal || lookup->path != lookup->redirected || !(flags & (O_CREAT | O_TRUNC)))
        return true;
    errno = EACCES;
    return false;
}

/* A relative path may lead into the tree too, from a directory that was opened there. */
static int fill_if_attribute(const struct lookup *lookup, int file, int flags)
{
    int before = errno;
    bool may_be = *lookup->normal || (*lookup->path != '/' && host_fabric_path());
    int error = may_be ? tree_fill(file, flags) : 0;
    errno = error ? error : before;
    return error;
}

static int finish_open(const struct lookup *lookup, int file, int flags)
{
    int error = file < 0 ? 0 : fill_if_attribute(lookup, file, flags);
    if (!error)
        return file;
    close(file);
    return minus_one_with_errno(error);
}

/* The caller passes a mode only with these flags. */
#define MODE(flags)                                                                                \
    ({                                                                                             \
        va_list rest;                                                                              \
        va_start(rest, flags);                                                                     \
        mode_t mode = flags & O_CREAT || (flags & O_TMPFILE) == O_TMPFILE ? va_arg(rest, int) : 0; \
        va_end(rest);                                                                              \
        mode;                                                                                      \
    })

#define OPEN(name, parameters, arguments)                                                          \
    INTERPOSE(int, name, LIST parameters)                                                          \
    {                                                                                              \
        struct lookup lookup;                                                                      \
        if (!look_up(&lookup, path) || !may_open(&lookup, flags))                                  \
            return -1;                                                                             \
        if (!strcmp(lookup.normal, NODES "/rdma_cm"))                                              \
            return cm_open(flags);                                                                 \
        path = lookup.path;                                                                        \
        return finish_open(&lookup, REAL(name) arguments, flags);                                  \
    }

// clang-format off
AND_64(OPEN, open, (const char *path, int flags, ...), (path, flags, MODE(flags)))
AND_64(OPEN, openat, (int at, const char *path, int flags, ...), (at, path, flags, MODE(flags)))
OPEN(__open_2, (const char *path, int flags), (path, flags))
OPEN(__open64_2, (const char *path, int flags), (path, flags))
OPEN(__openat_2, (int at, const char *path, int flags), (at, path, flags))
OPEN(__openat64_2, (int at, const char *path, int flags), (at, path, flags))
// clang-format on

static FILE *open_stream(FILE *(*real)(const char *, const char *), const char *path,
                         const char *mode)
{
    struct lookup lookup;
    int flags = *mode != 'r' ? O_WRONLY | O_CREAT : strchr(mode, '+') ? O_RDWR : O_RDONLY;
    if (!look_up(&lookup, path) || !may_open(&lookup, flags))
        return NULL;
    FILE *stream = real(lookup.path, mode);
    flags |= strchr(mode, 'e') ? O_CLOEXEC : 0;
    int error = stream ? fill_if_attribute(&lookup, fileno(stream), flags) : 0;
    if (!error)
        return stream;
    fclose(stream);
    return null_with_errno(error);
}

#define FOPEN(name, parameters)                                                                    \
    INTERPOSE(FILE *, name, LIST parameters)                                                       \
    {                                                                                              \
        return open_stream(REAL(name), path, mode);                                                \
    }

AND_64(FOPEN, fopen, (const char *path, const char *mode))

/* glob does not call the functions above unless it is given them. */
static int redirect_glob(const char *pattern, int flags, glob64_t *out)
{
    if (!pattern || !out || flags & GLOB_ALTDIRFUNC ||
        !(has_prefix(pattern, "/sys/") || has_prefix(pattern, "/dev/")))
        return flags;
    out->gl_opendir = (void *)interposed_opendir;
    out->gl_readdir = (void *)readdir64;
    out->gl_closedir = (void *)closedir;
    out->gl_stat = (void *)stat64;
    out->gl_lstat = (void *)lstat64;
    return flags | GLOB_ALTDIRFUNC;
}

#define GLOB(name, parameters)                                                                     \
    INTERPOSE(int, name, LIST parameters)                                                          \
    {                                                                                              \
        return REAL(name)(pattern, redirect_glob(pattern, flags, out), on_error, out);             \
    }

AND_64(GLOB, glob, (const char *pattern, int flags, void *on_error, glob64_t *out))
