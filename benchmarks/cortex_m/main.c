/* Firmware that reads digits from the host's file `images`, and writes a byte for each to `answers`. */
#include <stdint.h>
#include <string.h>

#include "digits.h"

enum { OPEN = 1, WRITE = 5, READ = 6, EXIT = 0x18, FOR_READING = 1, FOR_WRITING = 5, DONE = 0x20026, FAILED = 0x20023 };

extern char stack_top[], data_start[], data_end[], data_source[], bss_start[], bss_end[];

/* ARM's semihosting: the emulator serves the request at this breakpoint. */
static int host(int request, uintptr_t argument) {
    register int r0 __asm__("r0") = request;
    register uintptr_t r1 __asm__("r1") = argument;
    __asm__ volatile("bkpt 0xab" : "+r"(r0) : "r"(r1) : "memory");
    return r0;
}

static int ask(int request, uintptr_t a, uintptr_t b, uintptr_t c) {
    const uintptr_t arguments[] = {a, b, c};
    return host(request, (uintptr_t)arguments);
}

static void classify_all(void) {
    static uint8_t pixels[DIGITS_INPUT_SIZE];
    static float input[DIGITS_INPUT_SIZE], output[DIGITS_OUTPUT_SIZE];
    const int images = ask(OPEN, (uintptr_t)"images", FOR_READING, strlen("images"));
    const int answers = ask(OPEN, (uintptr_t)"answers", FOR_WRITING, strlen("answers"));
    while (ask(READ, images, (uintptr_t)pixels, sizeof pixels) == 0) {
        uint8_t best = 0;
        for (int i = 0; i < DIGITS_INPUT_SIZE; i++) input[i] = pixels[i] / 255.0f;
        digits_predict(input, output);
        for (uint8_t i = 1; i < DIGITS_OUTPUT_SIZE; i++) best = output[i] > output[best] ? i : best;
        ask(WRITE, answers, (uintptr_t)&best, 1);
    }
}

void reset(void) {
    memcpy(data_start, data_source, (uintptr_t)data_end - (uintptr_t)data_start);
    memset(bss_start, 0, (uintptr_t)bss_end - (uintptr_t)bss_start);
    classify_all();
    host(EXIT, DONE);
}

static void fault(void) { host(EXIT, FAILED); }

__attribute__((section(".vectors"), used)) static const struct {
    char *stack;
    void (*handlers[3])(void);
} vectors = {stack_top, {reset, fault, fault}};
