/* Address handles. */
#include "objects.h"

int address_check(const struct context *context, const struct ibv_ah_attr *attr)
{
    const struct port_settings *port = &context->settings;
    if (attr->port_num != PORT_NUMBER || attr->sl >= SERVICE_LEVELS)
        return EINVAL;
    if (port->infiniband ? !attr->dlid : !attr->is_global)
        return EINVAL;
    if (!attr->is_global)
        return 0;
    if (attr->grh.sgid_index >= GID_TABLE)
        return EINVAL;
    const union ibv_gid *sgid = &port->gids[attr->grh.sgid_index], *dgid = &attr->grh.dgid;
    if (gid_is_empty(sgid))
        return ENODATA;
    if (port->infiniband || gid_is_multicast(dgid))
        return 0;
    return gid_is_empty(dgid) || gid_is_ipv4(sgid) != gid_is_ipv4(dgid) ? EINVAL : 0;
}

struct ibv_ah *ibv_create_ah(struct ibv_pd *pd, struct ibv_ah_attr *attr)
{
    LOCKED struct node *node = context_lock(pd->context);
    if (!node)
        return NULL;
    int error = address_check(context_of(pd->context), attr);
    struct ah *ah = error ? null_with_errno(error) : malloc(sizeof *ah);
    if (!ah)
        return NULL;
    *ah = (struct ah){.ibv = {.context = pd->context, .pd = pd}, .attr = *attr};
    ((struct pd *)pd)->users++;
    return &ah->ibv;
}

int ibv_destroy_ah(struct ibv_ah *ah)
{
    LOCKED struct node *node = context_lock_even_if_failed(ah->context);
    if (!node)
        return EIO;
    ((struct pd *)ah->pd)->users--;
    free(ah);
    return 0;
}

static int reverse_route(struct context *context, const struct ibv_grh *grh,
                         struct ibv_global_route *reply)
{
    struct route route;
    if (!read_network_header((const uint8_t *)grh, context->settings.infiniband, &route))
        return EPROTONOSUPPORT;
    for (uint8_t index = 0; index < GID_TABLE; index++)
        if (gid_equal(&context->settings.gids[index], &route.dgid)) {
            *reply = (struct ibv_global_route){
                .dgid = route.sgid,
                .sgid_index = index,
                .flow_label = route.flow_label,
                .hop_limit = route.hop_limit,
                .traffic_class = route.traffic_class,
            };
            return 0;
        }
    return ENOENT;
}

int ibv_init_ah_from_wc(struct ibv_context *context, uint8_t port, struct ibv_wc *wc,
                        struct ibv_grh *grh, struct ibv_ah_attr *attr)
{
    LOCKED struct node *node = context_lock(context);
    if (!node)
        return -1;
    *attr = (struct ibv_ah_attr){
        .dlid = wc->slid,
        .sl = wc->sl,
        .src_path_bits = wc->dlid_path_bits,
        .is_global = !!(wc->wc_flags & IBV_WC_GRH),
        .port_num = port,
    };
    int error = attr->is_global ? reverse_route(context_of(context), grh, &attr->grh) : 0;
    if (error)
        errno = error;
    return error ? -1 : 0;
}

struct ibv_ah *ibv_create_ah_from_wc(struct ibv_pd *pd, struct ibv_wc *wc, struct ibv_grh *grh,
                                     uint8_t port)
{
    struct ibv_ah_attr attr;
    return ibv_init_ah_from_wc(pd->context, port, wc, grh, &attr) ? NULL : ibv_create_ah(pd, &attr);
}
