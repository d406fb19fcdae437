// What CUDA C takes for granted, for a host compiler. host.cpp runs the threads.
struct Dim { unsigned x, y; };
extern "C" {
extern Dim threadIdx, blockIdx, blockDim, gridDim;
void __syncthreads();
}

#define __global__
#define __device__
#define __builtin_assume(fact)
#define __threadfence_system()
#define __launch_bounds__(threads)
#define __shared__ static  // blocks run one after another

// No header is included: it would take longer to read than the kernels take to compile.
#define UNARY(name) \
    static inline float name(float x) { return __builtin_##name##f(x); } \
    static inline double name(double x) { return __builtin_##name(x); }
#define BINARY(name) \
    static inline float name(float x, float y) { return __builtin_##name##f(x, y); } \
    static inline double name(double x, double y) { return __builtin_##name(x, y); }
UNARY(fabs) UNARY(floor) UNARY(sqrt) UNARY(exp) UNARY(expm1) UNARY(log) UNARY(log1p)
UNARY(sin) UNARY(cos) UNARY(tanh) UNARY(erf) BINARY(pow) BINARY(fmod) BINARY(copysign)
UNARY(log2) UNARY(log10) UNARY(lgamma) BINARY(atan2) BINARY(nextafter)

static inline float fma(float x, float y, float z) { return x * y + z; }
static inline double fma(double x, double y, double z) { return x * y + z; }
static inline float __int_as_float(int bits) { return __builtin_bit_cast(float, bits); }
static inline int __float_as_int(float x) { return __builtin_bit_cast(int, x); }
static inline double __longlong_as_double(long long bits) { return __builtin_bit_cast(double, bits); }
static inline void atomicMax(unsigned long long* place, unsigned long long x) { if (x > *place) *place = x; }

// A launch copies as many bytes as the kernel's parameter has, whatever the caller meant.
template <class Parameter> Parameter parameter_of(void (*)(Parameter));
#define ENTRY(name) \
    extern "C" const long name##_size = sizeof(parameter_of(name)); \
    extern "C" void name##_entry(void* bytes) { name(*(decltype(parameter_of(name))*)bytes); }
