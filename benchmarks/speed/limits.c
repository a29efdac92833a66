// Prints what the given number of threads can do: bytes read per second, then f32 FLOP per second.
#include <omp.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#ifdef __AVX512F__
#define LANES 16
#else
#define LANES 8
#endif
typedef float Vector __attribute__((vector_size(4 * LANES)));

enum { BYTES = 1 << 30, STREAMS = 4, CHAINS = 12, STEPS = 20000000, TRIES = 3 };
volatile float sink;

// One stream per thread would understate the limit by a third.
static void read_share(const Vector *data) {
  size_t count = BYTES / sizeof(Vector) / omp_get_num_threads() / STREAMS;
  const Vector *share = data + count * STREAMS * omp_get_thread_num();
  Vector sums[STREAMS] = {0};
  for (size_t i = 0; i < count; i++)
    for (int stream = 0; stream < STREAMS; stream++) sums[stream] += share[stream * count + i];
  for (int stream = 0; stream < STREAMS; stream++) sink += sums[stream][0];
}

static void multiply_and_add(const Vector *data) {
  Vector sums[CHAINS], factor = data[CHAINS];
  memcpy(sums, data, sizeof sums);
  for (int step = 0; step < STEPS; step++)
    for (int chain = 0; chain < CHAINS; chain++) sums[chain] = sums[chain] * factor + factor;
  for (int chain = 1; chain < CHAINS; chain++) sums[0] += sums[chain];
  for (int lane = 0; lane < LANES; lane++) sink += sums[0][lane];
}

static double best_seconds(void (*work)(const Vector *), const Vector *data, int threads) {
  double best = 1e9;
  for (int try = 0; try < TRIES; try++) {
    double start = omp_get_wtime();
#pragma omp parallel num_threads(threads)
    work(data);
    double seconds = omp_get_wtime() - start;
    best = seconds < best ? seconds : best;
  }
  return best;
}

int main(int count, char **arguments) {
  int threads = atoi(arguments[1]);
  Vector *data = memset(aligned_alloc(4096, BYTES), 0x3C, BYTES);
  printf("%g %g\n", BYTES / best_seconds(read_share, data, threads),
         2.0 * LANES * CHAINS * STEPS * threads / best_seconds(multiply_and_add, data, threads));
}
