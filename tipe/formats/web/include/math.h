#pragma once
/* What the runtime takes from libm. WebAssembly has none, so it imports JavaScript's Math. */
#define INFINITY __builtin_inff()
#define NAN __builtin_nanf("")
#define fabsf __builtin_fabsf
#define rintf __builtin_rintf
#define sqrtf __builtin_sqrtf

#define FROM_MATH(name) __attribute__((import_module("Math"), import_name(#name))) float math_##name
FROM_MATH(exp)(float);
FROM_MATH(expm1)(float);
FROM_MATH(log)(float);
FROM_MATH(log1p)(float);
FROM_MATH(max)(float, float);
FROM_MATH(min)(float, float);
FROM_MATH(pow)(float, float);
FROM_MATH(tanh)(float);
#define expf math_exp
#define expm1f math_expm1
#define logf math_log
#define log1pf math_log1p
#define fmaxf math_max
#define fminf math_min
#define powf math_pow
#define tanhf math_tanh
