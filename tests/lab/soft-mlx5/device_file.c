/* A device file is an alias of /dev/full, which nothing else writes to. At its first command it is swapped for an empty
 * file in which the provider can map its doorbell pages, and whose size tells the context. */
#include "model.h"
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/sysmacros.h>

static const off_t REGISTERS = (1l << 40) + 4096;
enum { NO_DEVICE = -1, UNOPENED = 0 };

static int context_of(int fd) {
    struct stat facts;
    if (fstat(fd, &facts)) return NO_DEVICE;
    if (S_ISCHR(facts.st_mode)) return facts.st_rdev == makedev(1, 7) ? UNOPENED : NO_DEVICE;
    return facts.st_size > REGISTERS && facts.st_size < REGISTERS + MOST ? facts.st_size - REGISTERS : NO_DEVICE;
}

static int swap_for_registers(int fd) {
    char link[32], path[256] = {0};
    sprintf(link, "/proc/self/fd/%d", fd);
    if (readlink(link, path, sizeof path - 1) < 0) FAIL("cannot read %s: %m", link);
    int registers = memfd_create("soft-mlx5", MFD_CLOEXEC), context = open_context(strrchr(path, '/') + 1);
    if (ftruncate(registers, REGISTERS + context) || dup3(registers, fd, O_CLOEXEC) < 0) FAIL("cannot make the doorbell pages: %m");
    void *clock = mmap(0, sizeof(__be64), PROT_WRITE, MAP_SHARED, registers, (MLX5_IB_MMAP_CORE_CLOCK << 8) * sysconf(_SC_PAGESIZE));
    if (clock == MAP_FAILED) FAIL("cannot map the clock's page: %m");
    all.contexts[context].clock = clock;
    tick();
    close(registers);
    return context;
}

EXPORTED ssize_t write(int fd, const void *bytes, size_t len) {
    int context = context_of(fd);
    const struct ib_uverbs_cmd_hdr *header = bytes;
    if (context == NO_DEVICE || (context == UNOPENED && (len < sizeof *header || header->command != IB_USER_VERBS_CMD_GET_CONTEXT)))
        return syscall(SYS_write, fd, bytes, len);
    const struct ib_uverbs_ex_cmd_hdr *more = (void *)(header + 1);
    int extended = !!(header->command & IB_USER_VERBS_CMD_FLAG_EXTENDED);
    size_t room = extended ? (header->out_words + more->provider_out_words) * 8 : header->out_words * 4;
    char answer[1024] __attribute__((aligned(8))) = {0};
    pthread_mutex_lock(&lock);
    if (context == UNOPENED) context = swap_for_registers(fd);
    if (!all.contexts[context].port) FAIL("a forked child gave command %u on its parent's device", header->command & 255);
    raise_events();
    int error = obey(all.contexts + context, header->command & 255, extended, extended ? (char *)(more + 1) : (char *)more, answer);
    pthread_mutex_unlock(&lock);
    if (room && !error) memcpy((void *)more->response, answer, room);
    return error ? (errno = error, -1) : (ssize_t)len;
}

/* As a kernel that knows no command by ioctl, so that libibverbs writes them. */
EXPORTED int soft_ioctl(int fd, unsigned long request, void *argument) __asm__("ioctl");
int soft_ioctl(int fd, unsigned long request, void *argument) {
    return context_of(fd) != NO_DEVICE ? (errno = EPROTONOSUPPORT, -1) : syscall(SYS_ioctl, fd, request, argument);
}
