/* A preload library that slows flushes and TCP sends, by the microseconds in environment variables. */

#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <poll.h>
#include <pthread.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/uio.h>
#include <time.h>
#include <unistd.h>

#define SOCKETS 4096

static long flush_us, trip_us, reply_us;
static long last_send[SOCKETS]; /* when each socket last sent, or 0 if it has received since */

static long setting(const char *name) {
    const char *value = getenv(name);
    return value ? atol(value) : 0;
}

__attribute__((constructor)) static void set_up(void) {
    flush_us = setting("BENCH_FLUSH_US");
    trip_us = setting("BENCH_TRIP_US");
    reply_us = setting("BENCH_REPLY_US");
    prctl(PR_SET_TIMERSLACK, 1); /* or each sleep lasts 50 microseconds longer */
}

static long now_us(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * 1000000 + now.tv_nsec / 1000;
}

static void sleep_us(long us) {
    struct timespec left = {us / 1000000, us % 1000000 * 1000};
    while (us > 0 && nanosleep(&left, &left) && errno == EINTR) {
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

/* A server with one thread must not sleep, so what it writes is queued, and a thread of ours sends it when due. */

struct reply {
    struct reply *next;
    long due;
    int fd; /* a duplicate, since the server may close its own first */
    size_t size;
    char data[];
};

static struct reply *replies, **end_of_replies = &replies;
static pthread_mutex_t replies_lock = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t has_replies = PTHREAD_COND_INITIALIZER;

static struct reply *next_reply(void) {
    pthread_mutex_lock(&replies_lock);
    while (!replies) pthread_cond_wait(&has_replies, &replies_lock);
    struct reply *reply = replies;
    if (!(replies = reply->next)) end_of_replies = &replies;
    pthread_mutex_unlock(&replies_lock);
    return reply;
}

static void *send_replies(void *unused) {
    for (;;) {
        struct reply *reply = next_reply();
        sleep_us(reply->due - now_us());
        for (size_t done = 0; done < reply->size;) {
            ssize_t sent = sendto(reply->fd, reply->data + done, reply->size - done, MSG_NOSIGNAL, NULL, 0);
            if (sent >= 0) done += sent;
            else if (errno == EAGAIN) poll(&(struct pollfd){reply->fd, POLLOUT}, 1, -1);
            else if (errno != EINTR) break;
        }
        close(reply->fd);
        free(reply);
    }
}

static void start_sending_replies(void) {
    pthread_t thread;
    pthread_create(&thread, NULL, send_replies, NULL);
}

static ssize_t queue_reply(int fd, const struct iovec *parts, int count) {
    static pthread_once_t started = PTHREAD_ONCE_INIT;
    pthread_once(&started, start_sending_replies);
    size_t size = 0;
    for (int part = 0; part < count; part++) size += parts[part].iov_len;
    struct reply *reply = malloc(sizeof *reply + size);
    *reply = (struct reply){.due = now_us() + reply_us, .fd = dup(fd)};
    for (int part = 0; part < count; part++) {
        memcpy(reply->data + reply->size, parts[part].iov_base, parts[part].iov_len);
        reply->size += parts[part].iov_len;
    }
    pthread_mutex_lock(&replies_lock);
    *end_of_replies = reply;
    end_of_replies = &reply->next;
    pthread_mutex_unlock(&replies_lock);
    pthread_cond_signal(&has_replies);
    return size;
}

ssize_t write(int fd, const void *data, size_t size) {
    FIND_REAL(write);
    return reply_us && is_network(fd) ? queue_reply(fd, &(struct iovec){(void *)data, size}, 1) : real(fd, data, size);
}

ssize_t writev(int fd, const struct iovec *parts, int count) {
    FIND_REAL(writev);
    return reply_us && is_network(fd) ? queue_reply(fd, parts, count) : real(fd, parts, count);
}
