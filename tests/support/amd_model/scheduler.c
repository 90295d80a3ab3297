// Each lane is a coroutine. A wave runs all the way to its next barrier before another starts, and
// shared memory begins as NaN, so a missing barrier gives a wrong answer every time.
#include <setjmp.h>
#include <stddef.h>
#include <string.h>
#include <ucontext.h>

#include "model.h"

enum { MOST_THREADS = 1024, STACK_BYTES = 1 << 20, POISON = 0xFF };
typedef enum { NEW, READY, AT_INSTRUCTION, AT_BARRIER, DONE } State;

typedef struct {
    State state;
    jmp_buf resume;  // cheaper than swapcontext, which makes a system call
    WaveInstruction *instruction;
    Call *call;
} Lane;

_Alignas(256) unsigned char global_smem[256 << 10];
const Launch *launch;
int program, thread;

static Lane lanes[MOST_THREADS];
static _Alignas(64) char stacks[MOST_THREADS][STACK_BYTES];
static jmp_buf scheduler, on_fault;
static const char *fault_message;

void fault(const char *message) {
    fault_message = message;
    _longjmp(on_fault, 1);
}

static void pause_as(State state) {
    lanes[thread].state = state;
    if (!_setjmp(lanes[thread].resume)) _longjmp(scheduler, 1);
}

void wait_at_barrier(void) { pause_as(AT_BARRIER); }

void execute_together(WaveInstruction *instruction, Call *call) {
    lanes[thread].instruction = instruction;
    lanes[thread].call = call;
    pause_as(AT_INSTRUCTION);
}

static void lane_main(void) {
    launch->entry(launch->arguments);
    pause_as(DONE);
}

static void run_lane(int index) {
    static ucontext_t start;
    thread = index;
    if (_setjmp(scheduler)) return;
    if (lanes[index].state == READY) _longjmp(lanes[index].resume, 1);
    getcontext(&start);
    start.uc_stack = (stack_t){.ss_sp = stacks[index], .ss_size = STACK_BYTES};
    makecontext(&start, lane_main, 0);
    setcontext(&start);
}

static void run_wave(int first) {
    Lane *wave = &lanes[first];
    for (;;) {
        // Where lanes have diverged, those that are furthest behind go first.
        Lane *earliest = NULL;
        for (int i = 0; i < launch->lanes; i++) {
            if (wave[i].state == NEW || wave[i].state == READY) run_lane(first + i);
            if (wave[i].state != AT_INSTRUCTION) continue;
            if (!earliest || wave[i].call->site < earliest->call->site) earliest = &wave[i];
        }
        if (!earliest) return;
        Call *calls[MOST_LANES] = {0};
        for (int i = 0; i < launch->lanes; i++) {
            if (wave[i].state == AT_INSTRUCTION && wave[i].call->site == earliest->call->site) {
                calls[i] = wave[i].call;
                wave[i].state = READY;
            }
        }
        earliest->instruction(calls, earliest->call);
    }
}

static void run_program(void) {
    int threads = launch->waves * launch->lanes, waiting;
    memset(global_smem, POISON, sizeof global_smem);
    for (int i = 0; i < threads; i++) lanes[i].state = NEW;
    do {
        for (int first = 0; first < threads; first += launch->lanes) run_wave(first);
        waiting = 0;
        for (int i = 0; i < threads; i++) {
            if (lanes[i].state == AT_BARRIER) {
                lanes[i].state = READY;
                waiting++;
            }
        }
        if (waiting && waiting != threads) fault("only some threads reached a barrier");
    } while (waiting);
    for (size_t i = launch->shared_bytes; i < sizeof global_smem; i++)
        if (global_smem[i] != POISON) fault("a write went past the kernel's shared memory");
}

// Returns null, or what went wrong.
const char *run_launch(const Launch *description) {
    launch = description;
    if (_setjmp(on_fault)) return fault_message;
    for (program = 0; program < launch->programs; program++) run_program();
    return NULL;
}
