/* What the fabric's part of /dev and /sys holds. */
#include "host.h"

#include <endian.h>
#include <inttypes.h>
#include <stdarg.h>
#include <stdio.h>
#include <sys/stat.h>
#include <unistd.h>

#define PRINTF(string, first) __attribute__((format(printf, string, first)))

enum { MAX_NAME = MAX_ATTRIBUTE, BYTES_PER_WORD = 4 };

/* One description of the tree serves both to build it and to read an attribute. */
struct walk {
    int root;           /* To build: the tree's directory. */
    const char *wanted; /* To read: the attribute's path within the tree. */
    char *value;
    char directory[MAX_NAME];
    int error;
};

struct text {
    char string[MAX_NAME];
};

PRINTF(1, 2) static struct text text(const char *format, ...)
{
    struct text result;
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(result.string, sizeof result.string, format, arguments);
    va_end(arguments);
    return result;
}

#define TEXT(...) text(__VA_ARGS__).string

/* Bytes in hexadecimal, with a colon after each `group` of them. */
static struct text hex(const void *bytes, unsigned length, unsigned group)
{
    struct text result = {0};
    char *end = result.string;
    for (unsigned i = 0; i < length; i++)
        end += sprintf(end, i && i % group == 0 ? ":%02x" : "%02x", ((const uint8_t *)bytes)[i]);
    return result;
}

/* Its parent has been entered before. Returns false if nothing in it is of interest. */
static bool enter(struct walk *walk, const char *parent, const char *name)
{
    strcpy(walk->directory, TEXT("%s%s/", parent, name));
    if (walk->wanted)
        return !strncmp(walk->wanted, walk->directory, strlen(walk->directory));
    if (mkdirat(walk->root, walk->directory, 0755))
        walk->error = errno;
    return true;
}

/* A NULL value is an attribute that cannot be read, like the type of an empty GID entry. */
static void attribute(struct walk *walk, const char *name, const char *value)
{
    struct text path = text("%s%s", walk->directory, name);
    if (!walk->wanted) {
        if (linkat(walk->root, PLACEHOLDER, walk->root, path.string, 0))
            walk->error = errno;
    } else if (!strcmp(walk->wanted, path.string)) {
        walk->error = value ? 0 : EINVAL;
        strcpy(walk->value, TEXT("%s\n", value ? value : ""));
    }
}

static void number(struct walk *walk, const char *name, uint64_t value)
{
    attribute(walk, name, TEXT("%" PRIu64, value));
}

static void device_node(struct walk *walk, const char *name)
{
    if (!walk->wanted && symlinkat("/dev/null", walk->root, TEXT("dev/infiniband/%s", name)))
        walk->error = errno;
}

static void walk_gids(struct walk *walk, const char *port, const struct host_device *device)
{
    const struct port_settings *settings = device->settings;
    const char *type = settings->infiniband ? "IB/RoCE v1" : "RoCE v2";
    const char *netdev = settings->infiniband ? NULL : device->netdev.name;
    enter(walk, port, "gids");
    for (unsigned i = 0; i < GID_TABLE; i++)
        attribute(walk, TEXT("%u", i), hex(&settings->gids[i], sizeof(union ibv_gid), 2).string);
    enter(walk, port, "gid_attrs");
    enter(walk, port, "gid_attrs/types");
    for (unsigned i = 0; i < GID_TABLE; i++)
        attribute(walk, TEXT("%u", i), gid_is_empty(&settings->gids[i]) ? NULL : type);
    enter(walk, port, "gid_attrs/ndevs");
    for (unsigned i = 0; i < GID_TABLE; i++)
        attribute(walk, TEXT("%u", i), gid_is_empty(&settings->gids[i]) ? NULL : netdev);
}

static struct traffic all_levels(const struct traffic by_sl[SERVICE_LEVELS])
{
    struct traffic sum = {0};
    for (unsigned sl = 0; sl < SERVICE_LEVELS; sl++) {
        sum.packets += by_sl[sl].packets;
        sum.bytes += by_sl[sl].bytes;
    }
    return sum;
}

static void walk_counters(struct walk *walk, const char *port, const struct counters *counters)
{
    if (enter(walk, port, "counters")) {
        struct traffic sent = all_levels(counters->sent), received = all_levels(counters->received);
        number(walk, "port_xmit_packets", sent.packets);
        number(walk, "port_xmit_data", sent.bytes / BYTES_PER_WORD);
        number(walk, "port_xmit_discards", counters->events[COUNT_dropped_stalled]);
        number(walk, "port_rcv_packets", received.packets);
        number(walk, "port_rcv_data", received.bytes / BYTES_PER_WORD);
        number(walk, "port_rcv_errors", counters->events[COUNT_dropped_too_long]);
        number(walk, "port_rcv_constraint_errors", counters->events[COUNT_dropped_bad_pkey]);
    }
    if (enter(walk, port, "hw_counters")) {
#define X(name) number(walk, #name, counters->events[COUNT_##name]);
        COUNTERS(X)
#undef X
    }
}

static void walk_port(struct walk *walk, const struct shared_fabric *shared,
                      const struct host_device *device)
{
    const struct port_settings *settings = device->settings;
    struct text port = text("%s", walk->directory);
    struct counters counters;
    port_counters_sum(shared, device->port, &counters);
    struct ibv_port_attr attr = port_attributes(settings, &counters);
    attribute(walk, "state", TEXT("%d: %s", attr.state, settings->active ? "ACTIVE" : "DOWN"));
    attribute(walk, "phys_state",
              TEXT("%d: %s", attr.phys_state, settings->active ? "LinkUp" : "Disabled"));
    attribute(walk, "link_layer", settings->infiniband ? "InfiniBand" : "Ethernet");
    attribute(walk, "rate", port_rate(device->settings));
    attribute(walk, "cap_mask", TEXT("0x%08x", attr.port_cap_flags));
    attribute(walk, "lid", TEXT("0x%x", attr.lid));
    number(walk, "lid_mask_count", attr.lmc);
    attribute(walk, "sm_lid", TEXT("0x%x", attr.sm_lid));
    number(walk, "sm_sl", attr.sm_sl);
    enter(walk, port.string, "pkeys");
    for (unsigned i = 0; i < attr.pkey_tbl_len; i++)
        attribute(walk, TEXT("%u", i), TEXT("0x%04x", settings->pkeys[i]));
    walk_gids(walk, port.string, device);
    walk_counters(walk, port.string, &counters);
}

static void walk_netdev(struct walk *walk, const char *parent, const struct host_device *device)
{
    if (!enter(walk, parent, device->netdev.name))
        return;
    attribute(walk, "address",
              hex(device->netdev.address, device->netdev.address_length, 1).string);
    number(walk, "addr_len", device->netdev.address_length);
    number(walk, "type", device->netdev.type);
    number(walk, "ifindex", device->netdev.index);
    number(walk, "mtu", device->netdev.mtu);
    number(walk, "dev_port", 0);
    number(walk, "carrier", device->settings->active);
    attribute(walk, "operstate", device->settings->active ? "up" : "down");
}

static void walk_device(struct walk *walk, const struct shared_fabric *shared,
                        const struct host_device *device)
{
    struct text name = text(DEVICE_NAME, device->number), node = text(NODE_NAME, device->number);
    device_node(walk, node.string);
    walk_netdev(walk, "sys/class/net/", device);
    if (enter(walk, "sys/class/infiniband_verbs/", node.string)) {
        attribute(walk, "ibdev", name.string);
        number(walk, "abi_version", 1);
    }
    if (!enter(walk, "sys/class/infiniband/", name.string))
        return;
    struct text top = text("%s", walk->directory);
    uint64_t guid = htobe64(device->settings->guid);
    attribute(walk, "node_guid", hex(&guid, sizeof guid, 2).string);
    attribute(walk, "sys_image_guid", hex(&guid, sizeof guid, 2).string);
    attribute(walk, "node_type", TEXT("%d: CA", IBV_NODE_CA));
    attribute(walk, "node_desc", TEXT("ibpy %s", name.string));
    attribute(walk, "hca_type", "ibpy-soft");
    attribute(walk, "fw_ver", FIRMWARE_VERSION);
    number(walk, "hw_rev", 0);
    enter(walk, top.string, "device");
    enter(walk, top.string, "device/net");
    walk_netdev(walk, TEXT("%sdevice/net/", top.string), device);
    enter(walk, top.string, "ports");
    if (enter(walk, top.string, "ports/1"))
        walk_port(walk, shared, device);
}

/* The ABI versions are those of Linux's uverbs, umad and ucma. */
static void walk_tree(struct walk *walk, const struct shared_fabric *shared)
{
    static const char *const directories[] = {
        "dev",           "dev/infiniband",       "sys", "sys/class", "sys/class/misc",
        "sys/class/net", "sys/class/infiniband",
    };
    for (size_t i = 0; i < LENGTH(directories); i++)
        enter(walk, "", directories[i]);
    device_node(walk, "rdma_cm");
    enter(walk, "sys/class/", "infiniband_verbs");
    number(walk, "abi_version", 6);
    enter(walk, "sys/class/", "infiniband_mad");
    number(walk, "abi_version", 5);
    enter(walk, "sys/class/", "misc/rdma_cm");
    number(walk, "abi_version", 4);
    EACH_DEVICE (device, shared)
        walk_device(walk, shared, &device);
}

/* Makes the directories, and for each attribute a link to PLACEHOLDER, which is there already. */
int sysfs_populate(int root, const struct shared_fabric *shared)
{
    struct walk walk = {.root = root};
    walk_tree(&walk, shared);
    return walk.error;
}

/* `path` has no leading slash. */
int sysfs_read(const char *path, char value[MAX_ATTRIBUTE])
{
    struct walk walk = {.wanted = path, .value = value, .error = ENODEV};
    walk_tree(&walk, host_fabric());
    return walk.error;
}
