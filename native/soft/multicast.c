/* Multicast groups. Attaching is joining: the fabric notes which nodes listen, by a hash of the
 * MGID, and each of those picks out the QPs that really belong.
 */
#include "objects.h"

struct attachment {
    struct list entry;
    struct qp *qp;
    union ibv_gid mgid;
    uint16_t mlid;
};

static unsigned bucket_of(const union ibv_gid *mgid)
{
    unsigned hash = 0;
    for (size_t i = 0; i < sizeof mgid->raw; i++)
        hash = hash * 31 + mgid->raw[i];
    return hash % GROUP_BUCKETS;
}

static bool matches(const struct attachment *attachment, const union ibv_gid *mgid, uint16_t mlid)
{
    return gid_equal(&attachment->mgid, mgid) &&
           (attachment->mlid == mlid || !attachment->qp->context->settings.infiniband);
}

void multicast_listeners(struct node *node, const union ibv_gid *mgid, uint64_t slots[SLOT_WORDS])
{
    _Atomic uint64_t *listeners = node->fabric.shared->listeners[bucket_of(mgid)];
    for (unsigned word = 0; word < SLOT_WORDS; word++)
        slots[word] = atomic_load(&listeners[word]);
}

void multicast_receive(struct node *node, const struct packet *packet)
{
    const struct route *route = &packet->route;
    LIST_EACH (attachment, &node->groups[bucket_of(&route->dgid)], struct attachment, entry)
        if (matches(attachment, &route->dgid, route->dlid))
            wire_receive_at(attachment->qp, packet);
}

static struct attachment *find(struct qp *qp, const union ibv_gid *mgid, uint16_t mlid)
{
    LIST_EACH (attachment, &qp->context->node->groups[bucket_of(mgid)], struct attachment, entry)
        if (attachment->qp == qp && matches(attachment, mgid, mlid))
            return attachment;
    return NULL;
}

int ibv_attach_mcast(struct ibv_qp *ibv, const union ibv_gid *mgid, uint16_t mlid)
{
    struct qp *qp = (struct qp *)ibv;
    LOCKED struct node *node = context_lock(ibv->context);
    if (!node)
        return EIO;
    if (HAS(qp->context, no_multicast))
        return EOPNOTSUPP;
    if (ibv->qp_type != IBV_QPT_UD || !gid_is_multicast(mgid) ||
        (qp->context->settings.infiniband && !lid_is_multicast(mlid)))
        return EINVAL;
    if (find(qp, mgid, mlid))
        return 0;
    struct attachment *attachment =
        qp->context->attachments < MAX_GROUP_ATTACHMENTS ? malloc(sizeof *attachment) : NULL;
    if (!attachment)
        return ENOMEM;
    *attachment = (struct attachment){.qp = qp, .mgid = *mgid, .mlid = mlid};
    list_append(&node->groups[bucket_of(mgid)], &attachment->entry);
    slot_set_add(node->fabric.shared->listeners[bucket_of(mgid)], node->slot);
    qp->attachments++;
    qp->context->attachments++;
    return 0;
}

static void detach(struct attachment *attachment)
{
    struct qp *qp = attachment->qp;
    struct node *node = qp->context->node;
    unsigned bucket = bucket_of(&attachment->mgid);
    list_remove(&attachment->entry);
    free(attachment);
    if (list_empty(&node->groups[bucket]))
        slot_set_remove(node->fabric.shared->listeners[bucket], node->slot);
    qp->attachments--;
    qp->context->attachments--;
}

int ibv_detach_mcast(struct ibv_qp *qp, const union ibv_gid *mgid, uint16_t mlid)
{
    LOCKED struct node *node = context_lock_even_if_failed(qp->context);
    if (!node)
        return EIO;
    struct attachment *attachment = find((struct qp *)qp, mgid, mlid);
    if (!attachment)
        return EINVAL;
    detach(attachment);
    return 0;
}

void multicast_detach_all(struct qp *qp)
{
    for (unsigned bucket = 0; qp->attachments && bucket < GROUP_BUCKETS; bucket++)
        LIST_EACH (attachment, &qp->context->node->groups[bucket], struct attachment, entry)
            if (attachment->qp == qp)
                detach(attachment);
}
