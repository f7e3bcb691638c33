#pragma once
/* With bulk memory, each of these is one WebAssembly instruction. */
#define memcpy __builtin_memcpy
#define memset __builtin_memset
