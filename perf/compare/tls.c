/* A stream over TLS 1.3 and TCP, with AES-128-GCM.
 *
 *     tls PORT PEM                  receives, and prints the bytes a second
 *     tls HOST:PORT SECONDS SIZE    sends messages of SIZE bytes
 *
 * Records are written and read many at a time, which saves most of OpenSSL's system calls. */
#include <openssl/err.h>
#include <openssl/ssl.h>
#include <stdlib.h>
#include <time.h>

enum { BATCH = 128 << 10 };

static void need(long succeeded) {
    if (succeeded <= 0) {
        ERR_print_errors_fp(stderr);
        exit(1);
    }
}

static double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec + time.tv_nsec / 1e9;
}

static void receive(SSL *tls, const char *port, const char *pem) {
    static char message[1 << 20];
    need(SSL_use_certificate_file(tls, pem, SSL_FILETYPE_PEM));
    need(SSL_use_PrivateKey_file(tls, pem, SSL_FILETYPE_PEM));
    need(SSL_set_num_tickets(tls, 0));
    BIO *listener = BIO_new_accept(port);
    BIO_set_accept_ip_family(listener, BIO_FAMILY_IPV4);
    need(BIO_do_accept(listener)); /* The first call only binds. */
    need(BIO_do_accept(listener));
    BIO *socket = BIO_pop(listener);
    SSL_set_bio(tls, socket, socket);
    SSL_set_read_ahead(tls, 1);
    SSL_set_default_read_buffer_len(tls, BATCH);
    need(SSL_accept(tls));
    double start = now();
    size_t total = 0, len, at;
    while (at = total % sizeof message, SSL_read_ex(tls, message + at, sizeof message - at, &len)) total += len;
    need(SSL_get_error(tls, 0) == SSL_ERROR_ZERO_RETURN);
    printf("%f\n", total / (now() - start));
}

static void send_for(SSL *tls, const char *address, double seconds, int size) {
    char *message = calloc(1, size);
    BIO *socket = BIO_new_connect(address), *batch = BIO_new(BIO_f_buffer());
    need(BIO_do_connect(socket));
    need(BIO_set_write_buffer_size(batch, BATCH));
    BIO_push(batch, socket);
    SSL_set_bio(tls, batch, batch);
    need(SSL_connect(tls));
    for (double end = now() + seconds; now() < end;) need(SSL_write(tls, message, size));
    need(SSL_shutdown(tls) >= 0);
}

int main(int count, char **words) {
    SSL_CTX *context = SSL_CTX_new(TLS_method());
    need(SSL_CTX_set_ciphersuites(context, "TLS_AES_128_GCM_SHA256"));
    if (count == 3) receive(SSL_new(context), words[1], words[2]);
    if (count == 4) send_for(SSL_new(context), words[1], atof(words[2]), atoi(words[3]));
    return count == 3 || count == 4 ? 0 : 2;
}
