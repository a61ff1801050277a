/* The host view, through each form of the calls that a C program may use. */
#include "harness.h"

#include <arpa/inet.h>
#include <dirent.h>
#include <fcntl.h>
#include <glob.h>
#include <ifaddrs.h>
#include <limits.h>
#include <linux/netlink.h>
#include <net/if.h>
#include <sys/ioctl.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/wait.h>

#define PORT "/sys/class/infiniband/soft1/ports/1"
#define FAILS(call, error) CHECK((call) < 0 && errno == error)
#define ANY(address) ((struct sockaddr *)&(address))

int fuzz_host(const uint8_t *data, size_t size);
int fuzz_cm(const uint8_t *data, size_t size);

static bool holds(int file, const char *wanted)
{
    char text[64] = "";
    return read(file, text, sizeof text - 1) > 0 && !close(file) && !strcmp(text, wanted);
}

SCENARIO(attributes_are_read_by_any_path_and_never_written)
{
    CHECK(holds(open(PORT "/state", O_RDONLY), "4: ACTIVE\n"));
    CHECK(holds(open64("//sys/./class/infiniband/soft0/../soft1//node_type", 0), "1: CA\n"));
    int directory = open(PORT, O_RDONLY | O_DIRECTORY);
    CHECK(holds(openat(directory, "gid_attrs/ndevs/1", O_RDONLY), "softeth1\n"));
    FAILS(openat(directory, "state", O_WRONLY | O_TRUNC), EACCES);
    FAILS(open(PORT "/new", O_WRONLY | O_CREAT, 0600), EACCES);
    FAILS(open(PORT "/gid_attrs/types/2", O_RDONLY), EINVAL);
    FAILS(open("/sys/class/infiniband/soft2/fw_ver", O_RDONLY), ENOENT);
    CHECK(!fopen(PORT "/state", "r+") && errno == EACCES);

    OK(chdir(PORT "/pkeys"));
    unsigned pkey;
    FILE *stream = fopen("0", "re");
    CHECK(fscanf(stream, "%x", &pkey) == 1 && pkey == 0xffff);
    EQUAL(fcntl(fileno(stream), F_GETFD), FD_CLOEXEC);
    fclose(stream);
}

SCENARIO(devices_are_listed_and_have_nodes)
{
    struct ibv_device *device = open_end(OPTIONS())->context->device;
    struct stat status;
    char path[PATH_MAX];
    snprintf(path, sizeof path, "/dev/infiniband/%s", device->dev_name);
    CHECK(!lstat(path, &status) && S_ISCHR(status.st_mode) && !access(path, R_OK | W_OK));
    CHECK(!stat(device->dev_path, &status) && S_ISDIR(status.st_mode));
    CHECK(!strcmp(realpath(device->ibdev_path, path), "/sys/class/infiniband/soft0"));
    CHECK(!strcmp(realpath("/dev/infiniband/../null", path), "/dev/null"));

    glob_t found;
    OK(glob("/sys/class/infiniband/*/ports/*/gids/1", 0, NULL, &found));
    CHECK(found.gl_pathc == 2 && !strcmp(found.gl_pathv[1], PORT "/gids/1"));
    globfree(&found);
    struct dirent **entries;
    EQUAL(scandir("/sys/class/infiniband", &entries, NULL, alphasort), 4);
    CHECK(!strcmp(entries[3]->d_name, "soft1"));
    for (int i = 0; i < 4; i++)
        free(entries[i]);
    free(entries);

    struct ibv_device **again = ibv_get_device_list(NULL);
    CHECK(again[0] == device && ibv_get_device_index(again[1]) != ibv_get_device_index(device));
    ibv_free_device_list(again);
    FAILS(socket(AF_NETLINK, SOCK_RAW, NETLINK_RDMA), EPROTONOSUPPORT);
}

SCENARIO(processes_that_look_at_once_all_find_the_tree)
{
    for (int i = 0; i < 8; i++)
        if (!fork())
            _exit(!holds(open(PORT "/link_layer", O_RDONLY), "Ethernet\n"));
    for (int status; wait(&status) > 0;)
        OK(status);
    char pattern[PATH_MAX];
    glob_t trees;
    snprintf(pattern, sizeof pattern, "%s/host-*", getenv("IBPY_SOFT_FABRIC"));
    CHECK(!glob(pattern, 0, NULL, &trees) && trees.gl_pathc == 1);
    globfree(&trees);
}

static bool is(const struct sockaddr *address, const char *text)
{
    return address->sa_family == AF_INET &&
           ((const struct sockaddr_in *)address)->sin_addr.s_addr == inet_addr(text);
}

SCENARIO(interfaces_are_found_in_every_way)
{
    unsigned index = if_nametoindex("softeth1"), matches = 0;
    char name[IF_NAMESIZE];
    CHECK(index && !strcmp(if_indextoname(index, name), "softeth1") && !if_nametoindex("softeth2"));
    struct ibv_gid_entry gid;
    OK(ibv_query_gid_ex(open_end(OPTIONS())->context, 1, GID_INDEX, &gid, 0));
    EQUAL(gid.ndev_ifindex, if_nametoindex("softeth0"));

    struct if_nameindex *names = if_nameindex();
    for (struct if_nameindex *entry = names; entry->if_name; entry++)
        matches += entry->if_index == index && !strcmp(entry->if_name, name);
    if_freenameindex(names);
    struct ifaddrs *addresses;
    OK(getifaddrs(&addresses));
    CHECK(!strcmp(addresses->ifa_name, "lo"));
    for (struct ifaddrs *entry = addresses; entry; entry = entry->ifa_next)
        matches += !strcmp(entry->ifa_name, name) && is(entry->ifa_addr, "192.0.2.2") &&
                   is(entry->ifa_netmask, "255.255.255.0") && entry->ifa_flags & IFF_RUNNING;
    freeifaddrs(addresses);
    DIR *listing = opendir("/sys/class/net");
    for (struct dirent *entry; (entry = readdir(listing));)
        matches += !strcmp(entry->d_name, name) || !strcmp(entry->d_name, "lo");
    CHECK(holds(openat(dirfd(listing), "softeth1/operstate", O_RDONLY), "up\n"));
    CHECK(holds(openat(dirfd(listing), "lo/ifindex", O_RDONLY), "1\n"));
    closedir(listing);
    EQUAL(matches, 4);

    int probe = socket(AF_INET, SOCK_DGRAM, 0);
    struct ifconf list = {0};
    OK(ioctl(probe, SIOCGIFCONF, &list));
    list.ifc_buf = malloc(list.ifc_len);
    OK(ioctl(probe, SIOCGIFCONF, &list));
    struct ifreq last = list.ifc_req[list.ifc_len / sizeof last - 1];
    free(list.ifc_buf);
    CHECK(!strcmp(last.ifr_name, name) && is(&last.ifr_addr, "192.0.2.2"));
    CHECK(!ioctl(probe, SIOCGIFBRDADDR, &last) && is(&last.ifr_addr, "192.0.2.255"));
    CHECK(!ioctl(probe, SIOCGIFINDEX, &last) && last.ifr_ifindex == (int)index);
    CHECK(!ioctl(probe, SIOCGIFHWADDR, &last) && last.ifr_hwaddr.sa_data[5] == 2);
    CHECK(!ioctl(probe, SIOCGIFMTU, &last) && last.ifr_mtu > 4096);
    OK(setsockopt(probe, SOL_SOCKET, SO_BINDTODEVICE, name, strlen(name)));
}

/* Asks the kernel itself before anything is sent, so that a failing test sends nothing either. */
static int bound(int type, const char *text, struct sockaddr_in *address)
{
    int file = socket(AF_INET, type, 0);
    socklen_t length = sizeof *address;
    *address = (struct sockaddr_in){AF_INET, .sin_addr.s_addr = inet_addr(text)};
    OK(bind(file, ANY(*address), length));
    OK(syscall(SYS_getsockname, file, address, &length));
    EQUAL(ntohl(address->sin_addr.s_addr) >> 24, 127);
    CHECK(!getsockname(file, ANY(*address), &length) && is(ANY(*address), text));
    return file;
}

SCENARIO(a_stream_shows_the_fabrics_addresses_at_both_ends)
{
    struct sockaddr_in server, client, seen;
    int listener = bound(SOCK_STREAM, "192.0.2.2", &server);
    int file = bound(SOCK_STREAM, "192.0.2.1", &client);
    OK(listen(listener, 1) || connect(file, ANY(server), sizeof server));
    CHECK(accept4(listener, ANY(seen), &(socklen_t){sizeof seen}, 0) >= 0);
    CHECK(!memcmp(&seen, &client, sizeof seen));
    OK(getpeername(file, ANY(seen), &(socklen_t){sizeof seen}));
    CHECK(!memcmp(&seen, &server, sizeof seen));

    struct sockaddr *cut_short = malloc(4);
    socklen_t length = 4;
    CHECK(!getpeername(file, cut_short, &length) && length == sizeof seen);
    free(cut_short);
}

SCENARIO(datagrams_are_translated_in_batches_too)
{
    struct sockaddr_in to[2], from, seen[2];
    int files[] = {bound(SOCK_DGRAM, "192.0.2.2", &to[0]), bound(SOCK_DGRAM, "127.0.0.1", &to[1])};
    int sender = bound(SOCK_DGRAM, "192.0.2.1", &from);
    char text[] = "text";
    struct iovec part = {text, sizeof text};
    struct mmsghdr messages[2];
    for (int i = 0; i < 2; i++)
        messages[i] = (struct mmsghdr){{&to[i], sizeof to[i], &part, 1}};
    CHECK(sendmmsg(sender, messages, 2, 0) == 2 && messages[1].msg_len == sizeof text);
    for (int i = 0; i < 2; i++)
        messages[i].msg_hdr.msg_name = &seen[i];
    EQUAL(recvmmsg(files[0], messages, 2, MSG_WAITFORONE, NULL), 1);
    EQUAL(recvmsg(files[1], &messages[1].msg_hdr, 0), sizeof text);
    CHECK(!memcmp(&seen[0], &from, sizeof from) && !memcmp(&seen[1], &from, sizeof from));
}

SCENARIO(the_host_view_survives_seeded_noise)
{
    uint8_t data[512];
    srandom(1);
    for (int round = 0; round < 2000; round++) {
        for (size_t i = 0; i < sizeof data; i++)
            data[i] = random();
        data[0] %= 3;
        OK(fuzz_host(data, round % 8 ? sizeof data : random() % sizeof data));
    }
}

SCENARIO(rdma_cm_survives_seeded_noise)
{
    uint8_t data[2048];
    srandom(1);
    for (int round = 0; round < 200; round++) {
        for (size_t i = 0; i < sizeof data; i++)
            data[i] = random();
        OK(fuzz_cm(data, sizeof data));
    }
}
