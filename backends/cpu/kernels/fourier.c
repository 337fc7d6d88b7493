#include "cpu/kernels/fourier.h"

#include "base/numbers.h"
#include "cpu/scalars.h"
#include "cpu/vector/formats.h"

// Element k of series i is at k * width + i. Each stage works in place, or writes to the spare arrays and swaps them
// in.
typedef struct batch {
    double *re, *im, *spare_re, *spare_im;
    int64_t width;
} batch;

VEC_INLINE void swap_in(batch *b) {
    *b = (batch){b->spare_re, b->spare_im, b->re, b->im, b->width};
}

// ---- The FFT ----

// Runs `count` butterflies of one radix, whose inputs lie `gap` apart. Their outputs lie `count` apart, and output k is
// multiplied by twiddles[k]. Here and below, numbers in loops are scalars so that the compiler vectorises the loops.
#define STORE_OUTPUT(k, value_re, value_im)                                      \
    do {                                                                         \
        const double out_re = (value_re), out_im = (value_im);                   \
        y_re[(k)*count + q] = out_re * twiddles[k].re - out_im * twiddles[k].im; \
        y_im[(k)*count + q] = out_re * twiddles[k].im + out_im * twiddles[k].re; \
    } while (0)

VEC_INLINE void butterflies(const double *re, const double *im, int64_t gap, double *y_re, double *y_im, int64_t count,
                            const cpu_phasor *twiddles, const cpu_phasor *roots, int radix) {
    VEC_LOOP
    for (int64_t q = 0; q < count; q++) {
        double total_re = re[q], total_im = im[q];
        VEC_FOR (j, CPU_LARGEST_RADIX, radix - 1) {
            total_re += re[(j + 1) * gap + q];
            total_im += im[(j + 1) * gap + q];
        }
        if (radix == 2) STORE_OUTPUT(1, re[q] - re[gap + q], im[q] - im[gap + q]);
        if (radix == 4) {
            const double a_re = re[q] - re[2 * gap + q], a_im = im[q] - im[2 * gap + q];
            const double b_re = re[gap + q] - re[3 * gap + q], b_im = im[gap + q] - im[3 * gap + q];
            const double c_re = (re[q] + re[2 * gap + q]) - (re[gap + q] + re[3 * gap + q]);
            const double c_im = (im[q] + im[2 * gap + q]) - (im[gap + q] + im[3 * gap + q]);
            STORE_OUTPUT(1, a_re + b_im, a_im - b_re);
            STORE_OUTPUT(2, c_re, c_im);
            STORE_OUTPUT(3, a_re - b_im, a_im + b_re);
        }
        // With an odd radix, outputs k and radix - k share their sums of cosines and of sines.
        VEC_FOR (pair, CPU_LARGEST_RADIX / 2, radix % 2 ? radix / 2 : 0) {
            const int k = pair + 1;
            double even_re = re[q], even_im = im[q], odd_re = 0, odd_im = 0;
            VEC_FOR (j, CPU_LARGEST_RADIX / 2, radix / 2) {
                const int64_t low = (j + 1) * gap + q, high = (radix - 1 - j) * gap + q;
                const double cosine = roots[(j + 1) * k % radix].re, sine = roots[(j + 1) * k % radix].im;
                even_re += (re[low] + re[high]) * cosine;
                even_im += (im[low] + im[high]) * cosine;
                odd_re += (im[high] - im[low]) * sine;
                odd_im += (re[low] - re[high]) * sine;
            }
            STORE_OUTPUT(k, even_re + odd_re, even_im + odd_im);
            STORE_OUTPUT(radix - k, even_re - odd_re, even_im - odd_im);
        }
        y_re[q] = total_re;
        y_im[q] = total_im;
    }
}
#undef STORE_OUTPUT

// Turns each of `done` interleaved transforms into `radix` shorter ones.
VEC_INLINE void pass(const cpu_fourier *tables, batch *b, int64_t done, int radix) {
    const int64_t part = tables->size / done / radix, count = done * b->width;
    cpu_phasor roots[CPU_LARGEST_RADIX], twiddles[CPU_LARGEST_RADIX];
    VEC_FOR (k, CPU_LARGEST_RADIX, radix) roots[k] = tables->roots[k * part * done];
    for (int64_t p = 0; p < part; p++) {
        VEC_FOR (k, CPU_LARGEST_RADIX, radix) twiddles[k] = tables->roots[k * p * done];
        butterflies(b->re + p * count, b->im + p * count, part * count, b->spare_re + radix * p * count,
                    b->spare_im + radix * p * count, count, twiddles, roots, radix);
    }
    swap_in(b);
}

static void fft(const cpu_fourier *tables, batch *b) {
    int64_t done = 1;
    for (; tables->size / done % 4 == 0; done *= 4) pass(tables, b, done, 4);
    for (; tables->size / done % 2 == 0; done *= 2) pass(tables, b, done, 2);
    for (; tables->size / done % 3 == 0; done *= 3) pass(tables, b, done, 3);
    for (; tables->size / done % 5 == 0; done *= 5) pass(tables, b, done, 5);
    for (; tables->size / done % 7 == 0; done *= 7) pass(tables, b, done, 7);
}

// Exchanging the parts before and after a transform inverts it, apart from a factor.
VEC_INLINE void exchange_parts(batch *b) {
    *b = (batch){b->im, b->re, b->spare_im, b->spare_re, b->width};
}

static void multiply(const batch *b, const cpu_phasor *factors, int64_t count) {
    for (int64_t k = 0; k < count; k++) {
        const double factor_re = factors[k].re, factor_im = factors[k].im;
        double *re = b->re + k * b->width, *im = b->im + k * b->width;
        VEC_LOOP
        for (int64_t i = 0; i < b->width; i++) {
            const double x_re = re[i], x_im = im[i];
            re[i] = x_re * factor_re - x_im * factor_im;
            im[i] = x_re * factor_im + x_im * factor_re;
        }
    }
}

static void convolve(const cpu_fourier *tables, batch *b) {
    multiply(b, tables->chirp, tables->points);
    fft(tables, b);
    multiply(b, tables->filter, tables->size);
    exchange_parts(b);
    fft(tables, b);
    exchange_parts(b);
    multiply(b, tables->chirp, tables->points);
}

// Makes bins 0 to `points` of real series, from the transform of their even elements plus i times their odd ones.
static void untangle(const cpu_fourier *tables, batch *b) {
    const int64_t width = b->width, points = tables->points;
    const double *re = b->re, *im = b->im;
    double *y_re = b->spare_re, *y_im = b->spare_im;
    for (int64_t i = 0; i < width; i++) {
        y_re[i] = re[i] + im[i];
        y_re[points * width + i] = re[i] - im[i];
    }
    for (int64_t k = 1; k < points; k++) {
        const double turn_re = tables->turns[k].re, turn_im = tables->turns[k].im;
        const int64_t at = k * width, mirror = (points - k) * width;
        VEC_LOOP
        for (int64_t i = 0; i < width; i++) {
            const double odd_re = im[at + i] + im[mirror + i], odd_im = re[mirror + i] - re[at + i];
            y_re[at + i] = (re[at + i] + re[mirror + i] + (odd_re * turn_re - odd_im * turn_im)) / 2;
            y_im[at + i] = (im[at + i] - im[mirror + i] + (odd_re * turn_im + odd_im * turn_re)) / 2;
        }
    }
    swap_in(b);
}

// ---- In and out of a batch ----

VEC_INLINE int64_t series_start(const cpu_series *all, int64_t index) {
    return index / all->inner * all->outer_stride + index % all->inner * all->inner_stride;
}

VEC_INLINE void load(const cpu_transform *t, const batch *b, int64_t first, int64_t count, bool is_double) {
    const cpu_fourier *tables = &t->tables;
    const int64_t width = b->width, step = t->signal.step, given = fr_min(t->signal.count, tables->length);
    int64_t starts[CPU_FOURIER_BATCH];
    // Spare lanes repeat the last series.
    for (int64_t i = 0; i < width; i++) starts[i] = series_start(&t->signal, first + fr_min(i, count - 1));
    const int64_t whole = tables->turns ? given / 2 : t->signal.parts == 2 ? given : 0;
    memset(b->re + whole * width, 0, (size_t)((tables->size - whole) * width) * sizeof(double));
    memset(b->im + whole * width, 0, (size_t)((tables->size - whole) * width) * sizeof(double));
    for (int64_t k = 0; k < given; k++) {
        for (int part = 0; part < t->signal.parts; part++) {
            double *row = tables->turns ? (k % 2 ? b->im : b->re) + k / 2 * width : (part ? b->im : b->re) + k * width;
            const double weight = t->window ? cpu_get_real(t->window, k, is_double) : 1;
            for (int64_t i = 0; i < width; i++)
                row[i] = cpu_get_real(t->signal.data, starts[i] + k * step + part, is_double) * weight;
        }
    }
    for (int64_t k = tables->length / 2 + 1; t->is_mirrored && k < tables->length; k++) {
        for (int64_t i = 0; i < width; i++) {
            b->re[k * width + i] = b->re[(tables->length - k) * width + i];
            b->im[k * width + i] = -b->im[(tables->length - k) * width + i];
        }
    }
}

VEC_INLINE void store(const cpu_transform *t, const batch *b, int64_t first, int64_t count, bool is_double) {
    const int64_t width = b->width, length = t->tables.length, step = t->spectrum.step, bins = t->spectrum.count;
    const int64_t held = t->tables.turns ? fr_min(bins, t->tables.points + 1) : bins;
    const double factor = t->is_inverse ? 1 / (double)length : 1;
    for (int64_t i = 0; i < count; i++) {
        void *y = t->spectrum.data;
        const int64_t start = series_start(&t->spectrum, first + i);
        const double *re = b->re + i, *im = b->im + i;
        if (t->spectrum.parts == 1) {
            for (int64_t k = 0; k < bins; k++) cpu_set_real(y, start + k * step, re[k * width] * factor, is_double);
            continue;
        }
        for (int64_t k = 0; k < held; k++) {
            cpu_set_real(y, start + k * step, re[k * width] * factor, is_double);
            cpu_set_real(y, start + k * step + 1, im[k * width] * factor, is_double);
        }
        for (int64_t k = held; k < bins; k++) {
            cpu_set_real(y, start + k * step, re[(length - k) * width], is_double);
            cpu_set_real(y, start + k * step + 1, -im[(length - k) * width], is_double);
        }
        // A real signal's first and middle bins are real. Their phase depends on the sign of that zero, so it is made
        // +0, or NaN beside a real part that is not finite.
        if (t->signal.parts == 2) continue;
        cpu_set_real(y, start + 1, cpu_get_real(y, start, is_double) * 0 + 0, is_double);
        if (length % 2 == 0)
            cpu_set_real(y, start + length / 2 * step + 1,
                         cpu_get_real(y, start + length / 2 * step, is_double) * 0 + 0, is_double);
    }
}

VEC_INLINE void transform(const cpu_transform *t, int64_t first, int64_t count, void *workspace, bool is_double) {
    // A batch that is nearly full is filled up, since whole vectors are faster. Its workspace has the room.
    const int64_t width = 2 * count > t->batch_size ? t->batch_size : count;
    const int64_t reals = cpu_fourier_workspace(&t->tables) / 4 * width;
    double *memory = workspace;
    batch b = {memory, memory + reals, memory + 2 * reals, memory + 3 * reals, width};
    load(t, &b, first, count, is_double);
    if (t->is_inverse) exchange_parts(&b);
    (t->tables.chirp ? convolve : fft)(&t->tables, &b);
    if (t->is_inverse) exchange_parts(&b);
    if (t->tables.turns) untangle(&t->tables, &b);
    store(t, &b, first, count, is_double);
}

static void transform_floats(const cpu_transform *t, int64_t first, int64_t count, void *workspace) {
    transform(t, first, count, workspace, false);
}

static void transform_doubles(const cpu_transform *t, int64_t first, int64_t count, void *workspace) {
    transform(t, first, count, workspace, true);
}

const cpu_fourier_kernels CPU_KERNELS(fourier) = {transform_floats, transform_doubles};
