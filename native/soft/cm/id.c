/* The life of an id, and its options. */
#include "cm.h"

struct cm_id *id_create(struct cm *cm, enum rdma_port_space space, enum ibv_qp_type qp_type)
{
    for (unsigned tried = 0; cm->handles[++cm->next_id % MAX_IDS];)
        if (++tried == MAX_IDS)
            return NULL;
    struct cm_id *id = calloc(1, sizeof *id);
    if (!id)
        return NULL;
    id->cm = cm;
    id->comm_id = cm->node->slot << 24 | (cm->next_id & 0xffffff);
    id->port_space = space;
    id->qp_type = qp_type;
    id->port_offset = id->query.socket = -1;
    id->connection.local_psn = id->comm_id * 2654435761u >> 8; /* Looks random, as in Linux. */
    list_init(&id->events);
    list_init(&id->groups);
    list_append(&cm->ids, &id->entry);
    return cm->handles[id_handle(id)] = id;
}

void id_move(struct cm_id *id, struct cm_channel *channel)
{
    id->channel = channel;
    list_remove(&id->channel_entry);
    list_append(&channel->ids, &id->channel_entry);
    events_move(id);
}

/* Ends all that the id does, and tells its peer. */
static void stop(struct cm_id *id)
{
    connection_abort(id);
    timer_stop(&id->timer);
    sa_cancel(&id->query);
    LIST_EACH (group, &id->groups, struct cm_group, entry)
        sa_cancel(&group->query);
    list_remove(&id->listener_entry);
    port_release(id);
}

/* From now on it can only be destroyed. */
void id_lose_device(struct cm_id *id)
{
    stop(id);
    id->state = ID_REMOVED;
    id->device = NULL;
    event_post(id, RDMA_CM_EVENT_DEVICE_REMOVAL, 0);
}

void id_destroy(struct cm_id *id)
{
    stop(id);
    LIST_EACH (group, &id->groups, struct cm_group, entry)
        group_leave(group);
    events_discard(id, NULL);
    list_remove(&id->entry);
    list_remove(&id->channel_entry);
    id->cm->handles[id_handle(id)] = NULL;
    free(id);
}

/* An id waits for one thing at a time. */
void id_after(struct cm_id *id, uint64_t delay, void (*expire)(struct node *, struct timer *))
{
    id->timer.expire = expire;
    timer_start(id->cm->node, &id->timer, now() + delay);
}

static int set_byte(struct cm_id *id, int name, uint8_t value)
{
    if (name == RDMA_OPTION_ID_TOS) {
        id->tos = value;
        return 0;
    }
    if (id->qp_type != IBV_QPT_RC)
        return EINVAL;
    id->ack_timeout = value;
    id->ack_timeout_set = true;
    return 0;
}

static int set_flag(struct cm_id *id, int name, bool value)
{
    if (name == RDMA_OPTION_ID_REUSEADDR) {
        if (id->state != ID_IDLE && (!value || id->state == ID_LISTENING))
            return EINVAL;
        id->reuse_address = value;
    } else {
        if (id->state > ID_BOUND)
            return EINVAL;
        id->one_family = value;
        id->one_family_set = true;
    }
    port_update(id);
    return 0;
}

int id_set_option(struct cm_id *id, int level, int name, const void *value, size_t length)
{
    int flag;
    if (level == RDMA_OPTION_IB && name == RDMA_OPTION_IB_PATH) {
        size_t each = sizeof(struct ibv_path_data);
        return length % each ? EINVAL : id_set_route(id, value, length / each);
    }
    if (level != RDMA_OPTION_ID)
        return ENOSYS;
    switch (name) {
    case RDMA_OPTION_ID_TOS:
    case RDMA_OPTION_ID_ACK_TIMEOUT:
        return length == 1 ? set_byte(id, name, *(const uint8_t *)value) : EINVAL;
    case RDMA_OPTION_ID_REUSEADDR:
    case RDMA_OPTION_ID_AFONLY:
        if (length != sizeof flag)
            return EINVAL;
        memcpy(&flag, value, sizeof flag);
        return set_flag(id, name, flag);
    default:
        return ENOSYS;
    }
}
