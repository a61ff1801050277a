/* The fabric's network interfaces, listed after the machine's own. */
#include "host.h"

#include <dlfcn.h>
#include <ifaddrs.h>
#include <stdarg.h>
#include <stdio.h>
#include <sys/ioctl.h>

static struct sockaddr ipv4_address(in_addr_t address)
{
    return (union socket_address){.v4 = {AF_INET, .sin_addr.s_addr = address}}.any;
}

static bool first_ipv4(const struct host_device *device, in_addr_t *address)
{
    union ibv_gid ip;
    EACH_ADDRESS (ip, device)
        if (gid_is_ipv4(&ip)) {
            *address = gid_to_ipv4(&ip);
            return true;
        }
    return false;
}

/* With no buffer, SIOCGIFCONF only measures. */
static void extend_ifconf(struct ifconf *list, int room)
{
    const struct shared_fabric *shared = host_fabric();
    union ibv_gid ip;
    EACH_DEVICE (device, shared)
        EACH_ADDRESS (ip, &device) {
            struct ifreq request = {.ifr_addr = ipv4_address(gid_to_ipv4(&ip))};
            if (!gid_is_ipv4(&ip) || (list->ifc_buf && room - list->ifc_len < (int)sizeof request))
                continue;
            strcpy(request.ifr_name, device.netdev.name);
            if (list->ifc_buf)
                memcpy(list->ifc_buf + list->ifc_len, &request, sizeof request);
            list->ifc_len += sizeof request;
        }
}

static int answer_ifreq(const struct host_device *device, unsigned command, struct ifreq *request)
{
    in_addr_t address;
    switch (command) {
    case SIOCGIFNAME:
        strcpy(request->ifr_name, device->netdev.name);
        return 0;
    case SIOCGIFINDEX:
        request->ifr_ifindex = device->netdev.index;
        return 0;
    case SIOCGIFFLAGS:
        request->ifr_flags = device->netdev.flags;
        return 0;
    case SIOCGIFMTU:
        request->ifr_mtu = device->netdev.mtu;
        return 0;
    case SIOCGIFHWADDR:
        request->ifr_hwaddr.sa_family = device->netdev.type;
        memcpy(request->ifr_hwaddr.sa_data, device->netdev.address,
               sizeof request->ifr_hwaddr.sa_data);
        return 0;
    case SIOCGIFADDR:
    case SIOCGIFNETMASK:
    case SIOCGIFBRDADDR:
        if (!first_ipv4(device, &address))
            return minus_one_with_errno(EADDRNOTAVAIL);
        request->ifr_addr = ipv4_address(command == SIOCGIFADDR      ? address
                                         : command == SIOCGIFNETMASK ? ipv4_netmask()
                                                                     : address | ~ipv4_netmask());
        return 0;
    default:
        return minus_one_with_errno(EOPNOTSUPP);
    }
}

INTERPOSE(int, ioctl, int file, unsigned long command, ...)
{
    va_list rest;
    va_start(rest, command);
    void *argument = va_arg(rest, void *);
    va_end(rest);
    int room = command == SIOCGIFCONF && argument ? ((struct ifconf *)argument)->ifc_len : 0;
    int result = REAL(ioctl)(file, command, argument);
    if (command == SIOCGIFCONF && !result)
        extend_ifconf(argument, room);
    if (result >= 0 || errno != ENODEV || command < SIOCGIFNAME || command > SIOCGIFINDEX)
        return result;
    struct ifreq *request = argument;
    struct host_device device;
    bool found = command == SIOCGIFNAME ? host_find_netdev(NULL, request->ifr_ifindex, &device)
                                        : host_find_netdev(request->ifr_name, 0, &device);
    return found ? answer_ifreq(&device, command, request) : result;
}

INTERPOSE(unsigned, if_nametoindex, const char *name)
{
    struct host_device device;
    return host_find_netdev(name, 0, &device) ? device.netdev.index : REAL(if_nametoindex)(name);
}

INTERPOSE(char *, if_indextoname, unsigned index, char *name)
{
    struct host_device device;
    return host_find_netdev(NULL, index, &device) ? strcpy(name, device.netdev.name)
                                                  : REAL(if_indextoname)(index, name);
}

/* glibc does not ask if_nametoindex for the zone in "fe80::1%softeth0", but it takes an index. */
INTERPOSE(int, getaddrinfo, const char *host, const char *service, const void *hints, void *out)
{
    const char *zone = host ? strchr(host, '%') : NULL;
    char numeric[INET6_ADDRSTRLEN + IFNAMSIZ];
    struct host_device device;
    if (zone && zone - host < INET6_ADDRSTRLEN && host_find_netdev(zone + 1, 0, &device)) {
        snprintf(numeric, sizeof numeric, "%.*s%%%u", (int)(zone - host), host,
                 device.netdev.index);
        host = numeric;
    }
    return REAL(getaddrinfo)(host, service, hints, out);
}

/* glibc's if_freenameindex frees each name and then the array. */
INTERPOSE(struct if_nameindex *, if_nameindex, void)
{
    struct if_nameindex *list = REAL(if_nameindex)();
    const struct shared_fabric *shared = list ? host_fabric_if_in_its_namespace() : NULL;
    size_t count = 0;
    while (list && list[count].if_name)
        count++;
    EACH_DEVICE (device, shared) {
        struct if_nameindex *longer = reallocarray(list, count + 2, sizeof *list);
        if (longer)
            list = longer;
        if (!longer || !(list[count].if_name = strdup(device.netdev.name)))
            break;
        list[count++].if_index = device.netdev.index;
        list[count] = (struct if_nameindex){0};
    }
    return list;
}

/* freeifaddrs knows the entries that were added here by their netmasks. */
static union socket_address netmasks[] = {
    {.v4 = {AF_INET, .sin_addr.s_addr = __builtin_bswap32(0xffffff00)}},
    {.v6 = {AF_INET6, .sin6_addr.s6_addr32 = {UINT32_MAX, UINT32_MAX}}},
};

struct added_address {
    struct ifaddrs entry;
    union socket_address address;
    struct sockaddr broadcast;
    char name[IFNAMSIZ];
};

static struct ifaddrs *new_address(const struct host_device *device, const union ibv_gid *ip)
{
    struct added_address *added = calloc(1, sizeof *added);
    if (!added)
        return NULL;
    added->entry = (struct ifaddrs){
        .ifa_name = strcpy(added->name, device->netdev.name),
        .ifa_flags = device->netdev.flags,
        .ifa_addr = &added->address.any,
        .ifa_netmask = &netmasks[!gid_is_ipv4(ip)].any,
    };
    if (gid_is_ipv4(ip)) {
        added->address.any = ipv4_address(gid_to_ipv4(ip));
        added->broadcast = ipv4_address(gid_to_ipv4(ip) | ~ipv4_netmask());
        added->entry.ifa_broadaddr = &added->broadcast;
    } else {
        added->address.v6.sin6_family = AF_INET6;
        added->address.v6.sin6_scope_id = gid_is_link_local(ip) ? device->netdev.index : 0;
        memcpy(&added->address.v6.sin6_addr, ip, sizeof *ip);
    }
    return &added->entry;
}

/* IPv4 comes before IPv6, as in the kernel's list. */
INTERPOSE(int, getifaddrs, struct ifaddrs **end)
{
    if (REAL(getifaddrs)(end))
        return -1;
    while (*end)
        end = &(*end)->ifa_next;
    const struct shared_fabric *shared = host_fabric();
    union ibv_gid ip;
    for (int ipv4 = true; ipv4 >= false; ipv4--)
        EACH_DEVICE (device, shared)
            EACH_ADDRESS (ip, &device)
                if (gid_is_ipv4(&ip) == ipv4 && (*end = new_address(&device, &ip)))
                    end = &(*end)->ifa_next;
    return 0;
}

INTERPOSE(void, freeifaddrs, struct ifaddrs *list)
{
    for (struct ifaddrs **link = &list, *entry; (entry = *link);) {
        if (entry->ifa_netmask == &netmasks[0].any || entry->ifa_netmask == &netmasks[1].any) {
            *link = entry->ifa_next;
            free(entry);
        } else {
            link = &entry->ifa_next;
        }
    }
    REAL(freeifaddrs)(list);
}

static bool preloaded;

__attribute__((constructor)) static void find_out_if_preloaded(void)
{
    void *program = dlopen(NULL, RTLD_LAZY);
    preloaded = dlsym(program, "if_nameindex") == interposed_if_nameindex;
    dlclose(program);
}

/* The index of a port's interface, or 0 if the program could not look it up. */
unsigned interfaces_index_for_program(unsigned port)
{
    return preloaded && host_fabric_path() ? port_ifindex(port) : 0;
}

/* ioctl without the fabric's interfaces. */
int ioctl_on_real_interfaces(int socket, unsigned long command, void *argument)
{
    return REAL(ioctl)(socket, command, argument);
}
