// Identifiers, barriers and buffer instructions.
#include <string.h>

#include "model.h"

// Triton gives every buffer this length, and masks a lane by sending it past the end.
static const uint32_t BUFFER_BYTES = 0x7FFFFFFE;

void model_nothing(Call *call) {}
void model_barrier(Call *call) { wait_at_barrier(); }
void model_thread_id(Call *call) { RESULT(call, int32_t) = thread; }
void model_wave_id(Call *call) { RESULT(call, int32_t) = thread / launch->lanes; }
void model_program_id(Call *call) { RESULT(call, int32_t) = program; }

// Lanes of a wave run in step, so they see each other's shared memory without a barrier.
static void keep_in_step(Call *calls[], Call *any) {}
void model_wave_barrier(Call *call) { execute_together(keep_in_step, call); }

void model_hidden_arguments(Call *call) {
    static struct { int32_t programs[3]; int16_t threads[3], remainders[3]; } hidden;
    hidden.programs[0] = launch->programs;
    hidden.threads[0] = launch->waves * launch->lanes;
    RESULT(call, void *) = &hidden;
}

void model_make_buffer(Call *call) {
    if (ARGUMENT(call, 1, int16_t) != 0 || ARGUMENT(call, 2, uint32_t) != BUFFER_BYTES)
        fault("a buffer has a stride or length that the model lacks");
    RESULT(call, void *) = ARGUMENT(call, 0, void *);
}

// Null for a lane that is masked off. Offsets are unsigned bytes, as on the card.
static char *address(char *base, uint32_t lane_offset, uint32_t wave_offset, int64_t bytes) {
    if (lane_offset >= BUFFER_BYTES) return NULL;
    uintptr_t start = (uintptr_t)base + lane_offset + wave_offset;
    for (int i = 0; i < launch->tensor_count; i++)
        if (launch->tensors[i].start <= start && start + bytes <= launch->tensors[i].end)
            return (char *)start;
    fault("a buffer access lies outside every tensor");
}

static void load(void *to, const char *from, int64_t bytes) {
    from ? memcpy(to, from, bytes) : memset(to, 0, bytes);
}

void model_buffer_load(Call *call) {
    int64_t bytes = call->result_bytes;
    uint32_t lane_offset = ARGUMENT(call, 1, uint32_t), wave_offset = ARGUMENT(call, 2, uint32_t);
    load(call->result, address(ARGUMENT(call, 0, char *), lane_offset, wave_offset, bytes), bytes);
}

void model_buffer_store(Call *call) {
    int64_t bytes = call->first_argument_bytes;
    uint32_t lane_offset = ARGUMENT(call, 2, uint32_t), wave_offset = ARGUMENT(call, 3, uint32_t);
    char *to = address(ARGUMENT(call, 1, char *), lane_offset, wave_offset, bytes);
    if (to) memcpy(to, call->arguments[0], bytes);
}

void model_buffer_load_to_shared(Call *call) {
    int32_t bytes = ARGUMENT(call, 2, int32_t), both = ARGUMENT(call, 5, int32_t);
    uint32_t lane_offset = ARGUMENT(call, 3, uint32_t), wave_offset = ARGUMENT(call, 4, uint32_t);
    char *to = ARGUMENT(call, 1, char *) + both + thread % launch->lanes * bytes;
    load(to, address(ARGUMENT(call, 0, char *), lane_offset, wave_offset + both, bytes), bytes);
}

void model_global_load_to_shared(Call *call) {
    int32_t bytes = ARGUMENT(call, 2, int32_t), both = ARGUMENT(call, 3, int32_t);
    char *to = ARGUMENT(call, 1, char *) + both + thread % launch->lanes * bytes;
    load(to, address(ARGUMENT(call, 0, char *) + both, 0, 0, bytes), bytes);
}
