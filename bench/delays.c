/* A preload library that slows flushes and TCP sends, by the microseconds in two environment variables. */

#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <stdlib.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <time.h>

#define SOCKETS 4096

static long flush_us, trip_us;
static long last_send[SOCKETS]; /* when each socket last sent, or 0 if it has received since */

static long setting(const char *name) {
    const char *value = getenv(name);
    return value ? atol(value) : 0;
}

__attribute__((constructor)) static void set_up(void) {
    flush_us = setting("BENCH_FLUSH_US");
    trip_us = setting("BENCH_TRIP_US");
    prctl(PR_SET_TIMERSLACK, 1); /* or each sleep lasts 50 microseconds longer */
}

static long now_us(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * 1000000 + now.tv_nsec / 1000;
}

static void sleep_us(long us) {
    struct timespec left = {us / 1000000, us % 1000000 * 1000};
    while (us && nanosleep(&left, &left) && errno == EINTR) {
    }
}

static int is_network(int fd) {
    int family = 0;
    socklen_t size = sizeof family;
    getsockopt(fd, SOL_SOCKET, SO_DOMAIN, &family, &size);
    return family == AF_INET || family == AF_INET6;
}

#define FIND_REAL(name)              \
    static __typeof__(name) *real; \
    if (!real) real = dlsym(RTLD_NEXT, #name)

int fsync(int fd) {
    FIND_REAL(fsync);
    sleep_us(flush_us);
    return real(fd);
}

int fdatasync(int fd) {
    FIND_REAL(fdatasync);
    sleep_us(flush_us);
    return real(fd);
}

/* A message that takes several sends in a row is delayed once, as it would be on a network. */
ssize_t send(int fd, const void *data, size_t size, int flags) {
    FIND_REAL(send);
    if (!trip_us || !is_network(fd)) return real(fd, data, size, flags);
    long *last = &last_send[fd % SOCKETS];
    if (now_us() - *last > trip_us) sleep_us(trip_us);
    ssize_t sent = real(fd, data, size, flags);
    *last = now_us();
    return sent;
}

ssize_t recv(int fd, void *data, size_t size, int flags) {
    FIND_REAL(recv);
    ssize_t received = real(fd, data, size, flags);
    if (received > 0) last_send[fd % SOCKETS] = 0;
    return received;
}
