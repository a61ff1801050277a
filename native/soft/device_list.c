/* Listing devices. A device is one port of the fabric. */
#include "objects.h"

#include <endian.h>
#include <fcntl.h>
#include <stdio.h>
#include <unistd.h>

/* librdmacm compares one list with the next by pointer, so a device in use is listed as itself. */
static pthread_mutex_t devices_lock = PTHREAD_MUTEX_INITIALIZER;
static struct list devices = {&devices, &devices};

static void lock_devices(void)
{
    pthread_mutex_lock(&devices_lock);
}

static void unlock_devices(void)
{
    pthread_mutex_unlock(&devices_lock);
}

__attribute__((constructor)) static void on_load(void)
{
    pthread_atfork(lock_devices, unlock_devices, unlock_devices);
}

void device_get(struct device *device)
{
    lock_devices();
    device->references++;
    unlock_devices();
}

void device_put(struct device *device)
{
    lock_devices();
    if (!--device->references) {
        list_remove(&device->entry);
        free(device);
    }
    unlock_devices();
}

/* librdmacm keeps its contexts for good, by GUID and index. So the index is another wherever those
 * have stopped working: on another fabric, after a removal, and in a forked child. */
int port_device_index(const struct port_settings *settings, unsigned port)
{
    return ((settings->incarnation + (nodes_inheritances() << 16)) * MAX_PORTS + port) & INT_MAX;
}

static struct device *find_or_add(const char *path, unsigned port,
                                  const struct port_settings *settings, unsigned number)
{
    struct ibv_device ibv = {.node_type = IBV_NODE_CA, .transport_type = IBV_TRANSPORT_IB};
    if (PROFILE_HAS(settings->profile, iwarp))
        ibv.node_type = IBV_NODE_RNIC, ibv.transport_type = IBV_TRANSPORT_IWARP;
    if (PROFILE_HAS(settings->profile, unspecified_link))
        ibv.node_type = IBV_NODE_UNSPECIFIED, ibv.transport_type = IBV_TRANSPORT_UNSPECIFIED;
    snprintf(ibv.name, sizeof ibv.name, DEVICE_NAME, number);
    snprintf(ibv.dev_name, sizeof ibv.dev_name, NODE_NAME, number);
    snprintf(ibv.ibdev_path, sizeof ibv.ibdev_path, "/sys/class/infiniband/%s", ibv.name);
    snprintf(ibv.dev_path, sizeof ibv.dev_path, "/sys/class/infiniband_verbs/%s", ibv.dev_name);
    int index = port_device_index(settings, port);
    LIST_EACH (device, &devices, struct device, entry)
        if (device->index == index && !strcmp(device->ibv.name, ibv.name) &&
            !strcmp(device->fabric_path, path))
            return device;

    struct device *device = calloc(1, sizeof *device);
    if (!device)
        return NULL;
    device->ibv = ibv;
    device->port = port;
    device->index = index;
    device->guid = settings->guid;
    snprintf(device->fabric_path, sizeof device->fabric_path, "%s", path);
    list_append(&devices, &device->entry);
    return device;
}

void ibv_free_device_list(struct ibv_device **list)
{
    for (struct ibv_device **device = list; *device; device++)
        device_put((struct device *)*device);
    free(list);
}

/* A device that has been removed is left out, and keeps its number. */
static struct ibv_device **list_devices(struct fabric *fabric, const char *path, int *count)
{
    struct ibv_device **list = calloc(fabric->shared->port_count + 1, sizeof *list);
    for (unsigned port = 0, visible = 0; list && port < fabric->shared->port_count; port++) {
        struct port_settings settings;
        port_read(fabric, port, &settings);
        if (!port_is_visible(fabric->shared, &settings))
            continue;
        unsigned number = visible++;
        if (settings.removed)
            continue;
        lock_devices();
        struct device *device = find_or_add(path, port, &settings, number);
        if (device)
            device->references++;
        unlock_devices();
        if (!device) {
            ibv_free_device_list(list);
            return NULL;
        }
        list[(*count)++] = &device->ibv;
    }
    return list;
}

static const char *explain(int error)
{
    switch (error) {
    case EACCES:
        return "it must be a directory of this user's, with mode 0700";
    case EPROTO:
        return "it was not made by this version of ibpy; end the programs that use it";
    default:
        return strerror(error);
    }
}

struct ibv_device **ibv_get_device_list(int *num_devices)
{
    char path[PATH_MAX];
    struct fabric fabric;
    struct ibv_device **list = NULL;
    int count = 0, error = fabric_locate(path);
    if (error || (error = fabric_attach(&fabric, path))) {
        fprintf(stderr, "ibpy-soft: cannot use the fabric %s: %s\n", path, explain(error));
    } else {
        list = list_devices(&fabric, path, &count);
        fabric_detach(&fabric);
    }
    if (num_devices)
        *num_devices = list ? count : 0;
    return list ? list : null_with_errno(error ? error : ENOMEM);
}

const char *ibv_get_device_name(struct ibv_device *device)
{
    return device->name;
}

__be64 ibv_get_device_guid(struct ibv_device *device)
{
    return htobe64(((struct device *)device)->guid);
}

int ibv_get_device_index(struct ibv_device *device)
{
    return ((struct device *)device)->index;
}

EXPORT const char *ibv_get_sysfs_path(void)
{
    return "/sys";
}

/* Private to rdma-core. Returns the length of the text without its newline, or -1. */
EXPORT int ibv_read_sysfs_file(const char *directory, const char *name, char *text, size_t size)
{
    char path[PATH_MAX];
    snprintf(path, sizeof path, "%s/%s", directory, name);
    int file = open(path, O_RDONLY | O_CLOEXEC);
    if (file < 0)
        return -1;
    ssize_t length = read(file, text, size);
    close(file);
    if (length > 0 && text[length - 1] == '\n')
        length--;
    if (length < 0 || (size_t)length == size)
        return -1;
    text[length] = 0;
    return length;
}
