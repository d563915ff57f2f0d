/* The command `soft-mlx5`, which adds devices and changes them. with-soft-mlx5 has its manual. */
#include "port.h"
#include <stdarg.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <sys/sysmacros.h>

#define REFUSE(...) (fprintf(stderr, "soft-mlx5: " __VA_ARGS__), fputc('\n', stderr), exit(2))
#define NUMBER(field) {#field, offsetof(struct port, field)}

static const struct { const char *name; size_t offset; } numbers[] = {
    NUMBER(lid), NUMBER(lmc), NUMBER(mtu), NUMBER(needs_grh), NUMBER(no_multicast), NUMBER(no_clock), NUMBER(loss), NUMBER(late), NUMBER(hold),
    NUMBER(fail_send), NUMBER(fail_receive), NUMBER(fail_one_in), NUMBER(refuse_reset), NUMBER(refuse_create), NUMBER(refuse_handles),
    NUMBER(sent), NUMBER(received), NUMBER(errors), NUMBER(queries), NUMBER(resets), NUMBER(created), NUMBER(attached)};
static const struct { const char *name; uint32_t kind; } events[] = {
    {"reregister", IBV_EVENT_CLIENT_REREGISTER}, {"sm_change", IBV_EVENT_SM_CHANGE}, {"gid_change", IBV_EVENT_GID_CHANGE},
    {"device_fatal", IBV_EVENT_DEVICE_FATAL}};
static const struct { uint32_t gbits, width, speed; } rates[] = {
    {10, 2, 1}, {25, 1, 32}, {40, 2, 4}, {56, 2, 16}, {100, 2, 32}, {200, 2, 64}, {400, 2, 128}};

__attribute__((format(printf, 1, 2))) static char *text(const char *format, ...) {
    char *made;
    va_list rest;
    va_start(rest, format);
    if (vasprintf(&made, format, rest) < 0) FAIL("out of memory");
    va_end(rest);
    return made;
}

/* Makes the folders above `path`. */
static char *prepared(char *path) {
    for (char *slash = path; (slash = strchr(slash + 1, '/')); *slash = '/') *slash = 0, mkdir(path, 0755);
    return path;
}

/* A reader never sees half of it. */
static void publish(const char *folder, const char *name, const char *content) {
    char *path = prepared(text("%s/%s", folder, name)), *draft = text("%s/.draft", folder);
    FILE *file = fopen(draft, "w");
    if (!file || fprintf(file, "%s\n", content) < 0 || fclose(file) || rename(draft, path)) FAIL("cannot write %s: %m", path);
}

static char *in_fours(const void *bytes, int count) {
    const uint16_t *words = bytes;
    char *made = text("%04x", ntohs(*words));
    while (--count) made = text("%s:%04x", made, ntohs(*++words));
    return made;
}

static void publish_port(const struct port *port, const char *device) {
    char *folder = text("%s/ports/1", device);
    publish(device, "node_type", "1: CA");
    publish(device, "node_guid", in_fours(&(uint64_t){htobe64(port->guid)}, 4));
    publish(folder, "state", port->is_up ? "4: ACTIVE" : "1: DOWN");
    publish(folder, "link_layer", port->is_roce ? "Ethernet" : "InfiniBand");
    publish(folder, "lid", text("%#x", port->lid));
    publish(folder, "lid_mask_count", text("%u", port->lmc));
    for (size_t at = 0; at < COUNT(rates); at++)
        if (rates[at].width == port->width && rates[at].speed == port->speed) publish(folder, "rate", text("%u Gb/sec", rates[at].gbits));
    for (size_t at = 0; at < COUNT(port->pkeys); at++) publish(folder, text("pkeys/%zu", at), text("0x%04x", port->pkeys[at]));
    for (size_t at = 0; at < COUNT(port->gids); at++) {
        if (port->is_roce) publish(folder, text("gid_attrs/types/%zu", at), port->gids[at].is_v2 ? "RoCE v2" : "IB/RoCE v1");
        if (port->is_roce) publish(folder, text("gid_attrs/ndevs/%zu", at), "lo");
        publish(folder, text("gids/%zu", at), in_fours(&port->gids[at].address, 8));
    }
}

static uint64_t number(const char *word) {
    char *end;
    uint64_t value = strtoull(word, &end, 0);
    if (*end || !*word) REFUSE("'%s' is not a number", word);
    return value;
}

static _Atomic uint32_t *field(struct port *port, const char *name) {
    for (size_t at = 0; at < COUNT(numbers); at++)
        if (!strcmp(name, numbers[at].name)) return (void *)((char *)port + numbers[at].offset);
    REFUSE("there is no key '%s'; see with-soft-mlx5", name);
}

static void set_gids(struct port *port, char *list) {
    for (struct gid *it = port->gids; it < port->gids + COUNT(port->gids); it++) {
        char *version = strsep(&list, ",") ?: text("%s", ""), *address = strsep(&version, "/");
        struct gid gid = {.is_v2 = port->is_roce && !version};
        if (*address && inet_pton(AF_INET6, strchr(address, ':') ? address : text("::ffff:%s", address), &gid.address) != 1)
            REFUSE("'%s' is not an address", address);
        *it = gid;
    }
}

/* Gives the event that the change raises, or -1. */
static int set(struct port *port, const char *key, char *value) {
    if (!strcmp(key, "state")) return (port->is_up = !strcmp(value, "up")) ? IBV_EVENT_PORT_ACTIVE : IBV_EVENT_PORT_ERR;
    if (!strcmp(key, "gids")) return set_gids(port, value), IBV_EVENT_GID_CHANGE;
    if (!strcmp(key, "break")) return FAIL_PAIR + (strcmp(value, "all") ? (uint16_t)number(value) : 0);
    if (!strcmp(key, "break_silently")) return FAIL_PAIR_SILENTLY + (strcmp(value, "all") ? (uint16_t)number(value) : 0);
    if (!strcmp(key, "guid")) return port->guid = number(value), -1;
    if (!strcmp(key, "link")) return port->is_roce = !strcmp(value, "roce"), port->lid *= !port->is_roce, -1;
    if (!strcmp(key, "pkeys")) {
        for (size_t at = 0; at < COUNT(port->pkeys); at++) port->pkeys[at] = number(strsep(&value, ",") ?: "0");
        return IBV_EVENT_PKEY_CHANGE;
    }
    for (size_t at = 0; !strcmp(key, "event") && at < COUNT(events); at++)
        if (!strcmp(value, events[at].name)) return events[at].kind;
    for (size_t at = 0; !strcmp(key, "gbits") && at < COUNT(rates); at++)
        if (number(value) == rates[at].gbits) return port->width = rates[at].width, port->speed = rates[at].speed, -1;
    if (!strcmp(key, "event") || !strcmp(key, "gbits")) REFUSE("%s cannot be '%s'; see with-soft-mlx5", key, value);
    *field(port, key) = number(value);
    return strcmp(key, "lid") ? -1 : IBV_EVENT_LID_CHANGE;
}

/* Events are raised last, so that whoever reads one finds all the changes. */
static void change(struct port *port, const char *device, char **words) {
    uint32_t count = port->event_count;
    for (; *words; words++) {
        char *value = *words, *key = strsep(&value, "=");
        if (!value) REFUSE("'%s' is not KEY=VALUE", key);
        int event = set(port, key, value);
        if (event >= 0) port->events[count++ % COUNT(port->events)] = event;
    }
    publish_port(port, device);
    port->event_count = count;
}

static void add(const char *name, char **words) {
    int index = 0;
    while (mknod(text("/dev/infiniband/uverbs%d", index), S_IFCHR | 0666, makedev(1, 7)))
        if (index++, errno != EEXIST) FAIL("cannot make a device file: %m");
    char *card = text("%s/class/pci/0000:%02x:00.0", sysfs(), index + 1), *device = text("%s/infiniband/%s", card, name);
    if (symlink(device, prepared(text("%s/class/infiniband/%s", sysfs(), name)))) REFUSE("cannot add %s: %m", name);
    publish(card, "modalias", "pci:v000015B3d0000101Bsv000015B3sd00000007bc02sc07i00");
    publish(card, "vendor", "0x15b3");
    publish(card, "device", "0x101b");
    struct port *port = map_file(text("%s/port", card), sizeof *port, O_CREAT);
    *port = (struct port){.guid = index + 1, .is_up = 1, .lid = index + 1, .mtu = 4096, .width = 2, .speed = 64, .pkeys = {0xffff}};
    snprintf(port->name, sizeof port->name, "%s", name);
    change(port, device, words);
    if (!memcmp(port->gids, &(struct port){0}.gids, sizeof port->gids)) {
        char *own = text("fe80::%s", in_fours(&(uint64_t){htobe64(port->guid)}, 4)), *ip = text("127.0.%d.%d", 1 + index / 250, 1 + index % 250);
        set_gids(port, port->is_roce ? text("%s/v1,%s,%s/v1,%s", own, own, ip, ip) : own);
        publish_port(port, device);
    }

    /* libibverbs finds the device by this folder, so it comes last and whole. */
    char *verbs = text("%s/class/infiniband_verbs", sysfs()), *draft = text("%s/uverbs", card);
    publish(verbs, "abi_version", "6");
    publish(draft, "abi_version", "1");
    publish(draft, "dev", "1:7");
    publish(draft, "ibdev", name);
    if (symlink(card, text("%s/device", device)) || symlink(card, text("%s/device", draft)) || rename(draft, text("%s/uverbs%d", verbs, index)))
        FAIL("cannot add %s: %m", name);
}

int main(int count, char **words) {
    if (count < 3) REFUSE("usage: soft-mlx5 add|set DEVICE [KEY=VALUE...], or soft-mlx5 get DEVICE KEY");
    umask(0);
    flock(open("/sys/class/soft-mlx5", O_RDONLY), LOCK_EX);
    if (!strcmp(words[1], "add")) return add(words[2], words + 3), 0;
    char *device = text("%s/class/infiniband/%s", sysfs(), words[2]);
    if (access(device, F_OK)) REFUSE("there is no device %s", words[2]);
    struct port *port = map_file(text("%s/device/port", device), sizeof *port, 0);
    if (!strcmp(words[1], "set")) return change(port, device, words + 3), 0;
    if (strcmp(words[1], "get") || count != 4) REFUSE("the commands are add, set and get");
    printf("%u\n", *field(port, words[3]));
}
