/* What Cython sees of the inference runtime. Each instruction set's module has a copy of its own. */
#include <stddef.h>

typedef void (*runtime_kernel)(const void *layer, const void *x, const void *other, void *y, void *scratch, int first,
                               int last);

__attribute__((visibility("hidden"))) runtime_kernel runtime_kernel_named(const char *name);
__attribute__((visibility("hidden"))) size_t runtime_layer_bytes(void);
