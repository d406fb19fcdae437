// Runs a kernel's threads on one core. Where it has barriers, each thread of a block is a fibre.
#undef _FORTIFY_SOURCE  // it would refuse jumps between stacks
#include <setjmp.h>
#include <ucontext.h>

struct Dim { unsigned x, y; };
extern "C" { Dim threadIdx, blockIdx, blockDim, gridDim; }

namespace {
constexpr unsigned MOST_THREADS = 1024;
struct Fibre { jmp_buf place; bool started, finished; alignas(16) char stack[32 << 10]; } fibres[MOST_THREADS];
jmp_buf scheduler;
void (*kernel)(void*);
void* argument;

void yield() { if (!_setjmp(fibres[threadIdx.x].place)) _longjmp(scheduler, 1); }

void serve() {
    for (;;) {
        kernel(argument);
        fibres[threadIdx.x].finished = true;
        yield();
    }
}

// Runs a thread up to its next barrier or its end.
__attribute__((noinline)) void resume(Fibre& fibre) {
    static ucontext_t context;
    if (_setjmp(scheduler)) return;
    if (fibre.started) _longjmp(fibre.place, 1);
    fibre.started = true;
    getcontext(&context);
    context.uc_stack.ss_sp = fibre.stack;
    context.uc_stack.ss_size = sizeof fibre.stack;
    makecontext(&context, serve, 0);
    setcontext(&context);
}

unsigned nth(unsigned i, unsigned count, bool backwards) { return backwards ? count - 1 - i : i; }

// False if some threads wait at a barrier that others never reach.
bool run_block(bool backwards) {
    for (;;) {
        unsigned finished = 0;
        for (unsigned i = 0; i < blockDim.x; ++i) {
            Fibre& fibre = fibres[threadIdx.x = nth(i, blockDim.x, backwards)];
            fibre.finished = false;
            resume(fibre);
            finished += fibre.finished;
        }
        if (finished) return finished == blockDim.x;
    }
}
}

extern "C" void __syncthreads() { yield(); }

extern "C" int launch(void (*entry)(void*), void* bytes, int x, int y, int threads, int barriers, int backwards) {
    kernel = entry, argument = bytes;
    gridDim = {unsigned(x), unsigned(y)}, blockDim = {unsigned(threads), 1};
    for (int block = 0; block < x * y; ++block) {
        const unsigned number = nth(block, x * y, backwards);
        blockIdx = {number % x, number / x};
        if (barriers && !run_block(backwards)) {
            for (Fibre& fibre : fibres) fibre.started = false;
            return 1;
        }
        for (int i = 0; !barriers && i < threads; ++i) threadIdx.x = nth(i, threads, backwards), kernel(bytes);
    }
    return 0;
}
