/* c = a + b on every core: the peer for the CPU's add kernel. */
#include <stdlib.h>

static float *a, *b, *c;
static long count;

int prepare(long elements) {
    count = elements;
    a = malloc(count * sizeof(float));
    b = malloc(count * sizeof(float));
    c = malloc(count * sizeof(float));
    if (!a || !b || !c) return 1;
#pragma omp parallel for schedule(static)
    for (long i = 0; i < count; i++) {
        a[i] = 1 + i % 251;
        b[i] = 1 + i % 127;
        c[i] = 0;
    }
    return 0;
}

void add(void) {
    const float *restrict left = a, *restrict right = b;
    float *restrict sum = c;
#pragma omp parallel for simd schedule(static)
    for (long i = 0; i < count; i++) sum[i] = left[i] + right[i];
}

long wrong_sums(void) {
    long wrong = 0;
    for (long i = 0; i < count; i++) wrong += c[i] != 2 + i % 251 + i % 127;
    return wrong;
}
