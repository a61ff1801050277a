/* Telling the machine's own network from those that a lab's programs make.
 *
 * A machine may itself be on 192.0.2.0/24, and sockets must not follow that route. But a test may
 * put the same addresses on an IP link or a veth pair, and they are then that test's. The
 * difference is that the machine's addresses were there when the fabric was made.
 */
#include "host.h"

#include <linux/rtnetlink.h>
#include <sys/ioctl.h>
#include <sys/stat.h>
#include <unistd.h>

enum { MIN_PREFIX = 8 }; /* A VPN covers the default route with two of length 1. */

struct real_address {
    uint64_t identity;
    in_addr_t address;
    int ifindex;
};

/* The IPv4 addresses in a socket's network namespace. Returns how many. */
static unsigned list_addresses(int socket, struct real_address found[MAX_MACHINE_ADDRESSES])
{
    struct ifreq requests[MAX_MACHINE_ADDRESSES];
    struct ifconf list = {sizeof requests, .ifc_req = requests};
    if (ioctl_on_real_interfaces(socket, SIOCGIFCONF, &list))
        return 0;
    unsigned count = list.ifc_len / sizeof *requests;
    for (unsigned i = 0; i < count; i++) {
        struct ifreq *request = &requests[i];
        in_addr_t address = (union socket_address){.any = request->ifr_addr}.v4.sin_addr.s_addr;
        ioctl_on_real_interfaces(socket, SIOCGIFINDEX, request);
        uint64_t hash = hash_bytes(HASH_SEED, request->ifr_name, strlen(request->ifr_name));
        hash = hash_bytes(hash, &request->ifr_ifindex, sizeof request->ifr_ifindex);
        hash = hash_bytes(hash, &address, sizeof address);
        found[i] = (struct real_address){hash, address, request->ifr_ifindex};
    }
    return count;
}

static uint64_t network_namespace(void)
{
    struct stat status;
    return stat("/proc/thread-self/ns/net", &status) ? 0 : status.st_ino;
}

/* The fabric, if the calling thread is in the namespace in which it was made. Elsewhere its
 * addresses work too, but a program that has made a namespace expects no interfaces in it. */
const struct shared_fabric *host_fabric_if_in_its_namespace(void)
{
    const struct shared_fabric *shared = host_fabric();
    return shared && shared->network_namespace == network_namespace() ? shared : NULL;
}

void routes_record_machine(struct shared_fabric *shared)
{
    shared->network_namespace = network_namespace();
    struct real_address found[MAX_MACHINE_ADDRESSES];
    int probe = socket(AF_INET, SOCK_DGRAM | SOCK_CLOEXEC, 0);
    if (probe < 0)
        return;
    for (unsigned count = list_addresses(probe, found); count--;)
        shared->machine_addresses[count] = found[count].identity;
    close(probe);
}

static bool is_machines(const struct shared_fabric *shared, const struct real_address *address)
{
    for (unsigned i = 0; i < MAX_MACHINE_ADDRESSES; i++)
        if (shared->machine_addresses[i] == address->identity)
            return true;
    return false;
}

/* The interface of the calling thread's route to an address, or 0 if only a default one fits. */
static int route_interface(in_addr_t address)
{
    struct {
        struct nlmsghdr header;
        struct rtmsg route;
        struct rtattr attribute;
        in_addr_t destination;
        char room_for_reply[512];
    } message = {
        {offsetof(__typeof__(message), room_for_reply), RTM_GETROUTE, NLM_F_REQUEST, 0, 0},
        {AF_INET, .rtm_dst_len = 32, .rtm_flags = RTM_F_FIB_MATCH},
        {RTA_LENGTH(sizeof address), RTA_DST},
        .destination = address,
    };
    int netlink = socket(AF_NETLINK, SOCK_RAW | SOCK_CLOEXEC, NETLINK_ROUTE);
    if (netlink < 0)
        return 0;
    ssize_t length = send(netlink, &message, message.header.nlmsg_len, 0);
    if (length > 0)
        length = recv(netlink, &message, sizeof message, MSG_DONTWAIT);
    close(netlink);
    if (message.header.nlmsg_type != RTM_NEWROUTE || message.route.rtm_dst_len < MIN_PREFIX)
        return 0;
    int left = length - NLMSG_LENGTH(sizeof message.route), ifindex = 0;
    for (struct rtattr *item = RTM_RTA(NLMSG_DATA(&message)); RTA_OK(item, left);
         item = RTA_NEXT(item, left))
        if (item->rta_type == RTA_OIF)
            memcpy(&ifindex, RTA_DATA(item), sizeof ifindex);
    return ifindex;
}

/* Whether the lab's programs have made their own way to an address in the fabric's network: they
 * have put that network on an interface or added a route to it, or no port has the address and the
 * socket is in a namespace of theirs. */
bool routes_are_own(int socket, in_addr_t address, bool assigned)
{
    struct real_address found[MAX_MACHINE_ADDRESSES];
    const struct shared_fabric *shared = host_fabric();
    unsigned count = shared ? list_addresses(socket, found) : 0;
    bool any_own = false, any_machines = false;
    for (unsigned i = 0; i < count; i++) {
        if (is_machines(shared, &found[i]))
            any_machines |= ntohl(found[i].address) != INADDR_LOOPBACK;
        else if ((found[i].address ^ address) & ipv4_netmask())
            any_own = true;
        else
            return true;
    }
    if (!any_own || (!any_machines && !assigned))
        return any_own;
    int ifindex = route_interface(address);
    for (unsigned i = 0; i < count; i++)
        if (found[i].ifindex == ifindex && is_machines(shared, &found[i]))
            return false;
    return ifindex;
}
