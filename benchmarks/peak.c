// Prints one core's GFLOP/s in a loop of nothing but independent multiply-adds.
#include <stdio.h>
#include <time.h>

typedef float vec __attribute__((vector_size(BYTES)));
enum { CHAINS = 12, ROUNDS = 100000000 };

int main(int count, char **arguments) {
    vec sums[CHAINS], factor = (vec){0} + 0.5f * count, term = factor + 1;
    for (int i = 0; i < CHAINS; i++) sums[i] = term + (float)i;
    clock_t start = clock();
    for (int round = 0; round < ROUNDS; round++)
        for (int i = 0; i < CHAINS; i++) sums[i] = sums[i] * factor + term;
    double seconds = (double)(clock() - start) / CLOCKS_PER_SEC;
    for (int i = 1; i < CHAINS; i++) sums[0] += sums[i];
    printf("%f\n", 2.0 * CHAINS * ROUNDS * (BYTES / 4) / seconds / 1e9);
    return sums[0][0] == 0;
}
