/* The weights of one axis of a resize. reference.py has the same in NumPy, and says what they are. */
#include <math.h>

#include "kernel.h"

#ifdef __clang__ /* A fused multiply and add would round otherwise. */
#pragma STDC FP_CONTRACT OFF
#endif

static double sinc(double x) {
    const double angle = 3.141592653589793 * x;
    return x == 0 ? 1 : sin(angle) / angle;
}

/* The radius names the filter: bilinear, bicubic or Lanczos. */
static double curve(int radius, double x) {
    const double a = -0.5;
    x = fabs(x);
    if (x >= radius) return 0;
    if (radius == 1) return 1 - x;
    if (radius == 3) return sinc(x) * sinc(x / 3);
    return x < 1 ? ((a + 2) * x - (a + 3)) * x * x + 1 : ((a * x - 5 * a) * x + 8 * a) * x - 4 * a;
}

Index resize_weights(Index inputs, Index outputs, int radius, int32_t *starts, double *weights, Index room) {
    const double scale = (double)inputs / (double)outputs, stretch = scale > 1 ? scale : 1;
    const double reach = radius * stretch;
    Index taps = 0;
    for (int is_writing = 0; is_writing < 2 && taps * outputs <= room; is_writing++)
        for (Index x = 0; x < outputs; x++) {
            const double centre = scale * ((double)x + 0.5);
            const Index first = greater((Index)(centre - reach + 0.5), 0);
            const Index end = lesser((Index)(centre + reach + 0.5), inputs);
            taps = greater(taps, end - first);
            if (!is_writing) continue;
            const Index start = starts[x] = (int32_t)lesser(first, inputs - taps);
            double *own = weights + x * taps, sum = 0;
            for (Index at = start; at < start + taps; at++) {
                const double distance = ((double)at - centre + 0.5) * (1 / stretch);
                sum += own[at - start] = at >= first && at < end ? curve(radius, distance) : 0;
            }
            for (Index tap = 0; tap < taps; tap++) own[tap] /= sum;
        }
    return taps * outputs <= room ? taps : 0;
}
