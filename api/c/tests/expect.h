// How the tests in C and C++ fail.

#include <spinwire.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static inline void expect(bool holds, int line, const char *condition) {
    if (holds) return;
    fprintf(stderr, "line %d: %s (%s)\n", line, condition, spinwire_error_message());
    exit(1);
}

#define EXPECT(...) expect((__VA_ARGS__), __LINE__, #__VA_ARGS__)
#define OK(call) EXPECT((call) == SPINWIRE_OK)
#define REFUSED(call, status, words) EXPECT((call) == (status) && strstr(spinwire_error_message(), words))
