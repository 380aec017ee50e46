/* Preloaded into HyperQueue, which has no option for the address that it listens on. */
#include <arpa/inet.h>
#include <errno.h>
#include <string.h>
#include <sys/syscall.h>
#include <unistd.h>

int bind(int socket, const struct sockaddr *wanted, socklen_t length) {
    struct sockaddr_in local;
    if (wanted->sa_family == AF_INET6) {
        errno = EAFNOSUPPORT;
        return -1;
    }
    if (wanted->sa_family == AF_INET) {
        memcpy(&local, wanted, sizeof local);
        local.sin_addr.s_addr = inet_addr("127.0.0.1");
        wanted = (struct sockaddr *)&local;
    }
    return syscall(SYS_bind, socket, wanted, length);
}

/* Its worker and client connect to the host name. */
int gethostname(char *name, size_t length) {
    strncpy(name, "127.0.0.1", length);
    return 0;
}
