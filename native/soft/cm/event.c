/* The events that wait in a channel. */
#include "cm.h"

#include <poll.h>
#include <unistd.h>

/* Makes the descriptor readable if it should be. */
void events_signal(struct cm_channel *channel)
{
    if (channel->signalled || list_empty(&channel->events))
        return;
    /* With no reader left, a write would raise SIGPIPE. */
    struct pollfd end = {.fd = channel->pipe};
    channel->signalled = poll(&end, 1, 0) != 1 && write(channel->pipe, "!", 1) == 1;
}

/* The opposite. A thread that is blocked on the pipe takes the byte itself, or already has. */
void events_unsignal(struct cm_channel *channel, int fd)
{
    if (!channel->signalled || channel->readers || !list_empty(&channel->events))
        return;
    char byte;
    struct pollfd end = {.fd = fd, .events = POLLIN};
    channel->signalled = poll(&end, 1, 0) == 1 && read(fd, &byte, 1) != 1;
}

/* Returns the event, for the caller to fill in, or NULL if the program will not see it. */
struct cm_event *event_post(struct cm_id *id, enum rdma_cm_event_type type, int status)
{
    struct cm_event *event = id->uid ? calloc(1, sizeof *event) : NULL;
    if (!event)
        return NULL;
    event->id = id;
    event->body.uid = id->uid;
    event->body.id = id_handle(id);
    event->body.event = type;
    event->body.status = status;
    list_append(&id->events, &event->id_entry);
    list_append(&id->channel->events, &event->channel_entry);
    events_signal(id->channel);
    return event;
}

/* Passes on what the peer said. Private data always has the full length of its field. */
void event_describe(struct cm_event *event, const struct message *message, size_t skipped)
{
    size_t length = message_private_bytes(message->kind) - skipped;
    if (id_is_datagram(event->id)) {
        struct ucma_abi_ud_param *out = &event->body.param.ud;
        out->qp_num = message->qp_num;
        out->qkey = message->qkey;
        out->private_data_len = length;
        memcpy(out->private_data, message->private_data + skipped, length);
        return;
    }
    struct ucma_abi_conn_param *out = &event->body.param.conn;
    out->qp_num = message->qp_num;
    out->srq = message->srq;
    out->responder_resources = message->initiator_depth;
    out->initiator_depth = message->responder_resources;
    out->flow_control = message->flow_control;
    out->retry_count = message->retry_count;
    out->rnr_retry_count = message->rnr_retry_count;
    out->private_data_len = length;
    memcpy(out->private_data, message->private_data + skipped, length);
    event->body.ece = (struct ucma_abi_ece){message->vendor_id, message->vendor_options};
}

static void discard(struct cm_event *event)
{
    list_remove(&event->channel_entry);
    list_remove(&event->id_entry);
    free(event);
}

/* The channel has one. librdmacm waits for as many acknowledgements as were reported. */
void event_take(struct cm_channel *channel, struct ucma_abi_event_resp *out)
{
    struct cm_event *event = LIST_FIRST(&channel->events, struct cm_event, channel_entry);
    *out = event->body;
    event->id->events_reported++;
    if (event->group)
        event->group->events_reported++;
    if (event->request) {
        event->id->backlog++;
        id_move(event->request, channel);
    }
    discard(event);
}

/* All of an id's events, or those of one of its groups. Requests among them are rejected. */
void events_discard(struct cm_id *id, const struct cm_group *only)
{
    LIST_EACH (event, &id->events, struct cm_event, id_entry) {
        if (only && event->group != only)
            continue;
        if (event->request)
            id_destroy(event->request);
        discard(event);
    }
}

/* To the channel that the id now has. */
void events_move(struct cm_id *id)
{
    LIST_EACH (event, &id->events, struct cm_event, id_entry) {
        list_remove(&event->channel_entry);
        list_append(&id->channel->events, &event->channel_entry);
    }
    events_signal(id->channel);
}
