/* A node's rdma_cm, which exists while it has a channel, and how that follows the devices. */
#include "cm.h"

#include <unistd.h>

static void read_devices(struct cm *cm)
{
    struct fabric *fabric = &cm->node->fabric;
    cm->host = NO_HOST;
    for (unsigned index = 0; index < cm->device_count; index++) {
        struct cm_device *device = &cm->devices[index];
        device->index = index;
        device->version = port_read(fabric, index, &device->settings);
        while (strncmp(cm->devices[device->host].settings.host, device->settings.host, HOST_NAME))
            device->host++;
        if (!*device->settings.host)
            device->host = NO_HOST;
        else if (port_is_visible(fabric->shared, &device->settings))
            cm->host = device->host;
    }
}

static struct cm *create(struct node *node)
{
    unsigned count = port_count(node->fabric.shared);
    struct cm *cm = calloc(1, sizeof *cm + count * sizeof *cm->devices);
    if (!cm)
        return NULL;
    cm->node = node;
    cm->device_count = count;
    int error = port_table_open(cm);
    if (error) {
        free(cm);
        return null_with_errno(error);
    }
    /* A slot's last owner may have left messages on their way. They must find no id of ours. */
    cm->next_id = cm->next_port = now() / MICROSECOND * 2654435761u >> 8;
    list_init(&cm->ids);
    list_init(&cm->listeners);
    list_init(&cm->queries);
    for (unsigned bucket = 0; bucket < REQUEST_BUCKETS; bucket++)
        list_init(&cm->requests[bucket]);
    read_devices(cm);
    gsi_open(cm);
    return cm;
}

int cm_join(struct node *node)
{
    if (!node->cm && !(node->cm = create(node)))
        return errno;
    node->cm->channels++;
    return 0;
}

void cm_leave(struct node *node)
{
    struct cm *cm = node->cm;
    if (--cm->channels)
        return;
    gsi_close(cm);
    timer_stop(&cm->sa_timer);
    close(cm->port_table);
    free(cm);
    node->cm = NULL;
}

static bool has_lost_memberships(const struct port_settings *port, uint32_t events_seen)
{
    uint32_t total = port->event_count;
    for (uint32_t i = total - MIN(total - events_seen, EVENT_LOG); i != total; i++) {
        enum ibv_event_type type = port->events[i % EVENT_LOG];
        if (type == IBV_EVENT_PORT_ERR || type == IBV_EVENT_LID_CHANGE ||
            type == IBV_EVENT_CLIENT_REREGISTER)
            return port->infiniband;
    }
    return false;
}

/* The ids act before the new settings count, so a removed device can still disconnect. */
static void refresh_device(struct cm *cm, struct cm_device *device)
{
    struct port_settings next;
    device->version = port_read(&cm->node->fabric, device->index, &next);
    bool gone = next.failed || next.incarnation != device->settings.incarnation;
    bool reset = has_lost_memberships(&next, device->settings.event_count);
    LIST_EACH (id, &cm->ids, struct cm_id, entry) {
        if (id->device != device)
            continue;
        if (gone) {
            id_lose_device(id);
            continue;
        }
        if (reset)
            groups_reset(id);
        if (next.disconnects != device->settings.disconnects)
            connection_force_disconnect(id);
    }
    device->settings = next;
}

void cm_refresh(struct cm *cm)
{
    struct shared_port *ports = cm->node->fabric.shared->ports;
    for (unsigned index = 0; index < cm->device_count; index++)
        if (atomic_load(&ports[index].version) != cm->devices[index].version)
            refresh_device(cm, &cm->devices[index]);
    gsi_check_peers(cm);
}

/* A fault on either end's device strikes, if its code is in the range. */
static uint32_t fire(struct cm *cm, struct cm_device *local, struct cm_device *remote,
                     enum trigger_kind kind, uint32_t first, uint32_t last)
{
    struct cm_device *ends[] = {local, remote == local ? NULL : remote};
    for (unsigned end = 0; end < LENGTH(ends); end++) {
        if (!ends[end])
            continue;
        struct shared_port *port = &cm->node->fabric.shared->ports[ends[end]->index];
        uint32_t code = atomic_load(&port->triggers[kind].code);
        if (code >= first && code <= last && trigger_fire(&port->triggers[kind], 0) == code)
            return code;
    }
    return 0;
}

/* The fault from `first` to `last` that this attempt is to suffer, or 0. */
enum connect_fault cm_fault(struct cm *cm, struct cm_device *local, struct cm_device *remote,
                            enum connect_fault first, enum connect_fault last)
{
    return fire(cm, local, remote, TRIGGER_CONNECT, first, last);
}

uint64_t cm_fault_delay(struct cm *cm, struct cm_device *local, struct cm_device *remote)
{
    return fire(cm, local, remote, TRIGGER_CONNECT_DELAY, 1, UINT32_MAX) * MICROSECOND;
}
