// Instructions that move values between the lanes of a wave, or between bytes.
#include "model.h"

#define WAVE_INSTRUCTION(name)                                       \
    static WaveInstruction name;                                     \
    void model_##name(Call *call) { execute_together(name, call); }  \
    static void name(Call *calls[], Call *any)
#define EACH_ACTIVE(lane) for (int lane = 0; lane < launch->lanes; lane++) if (calls[lane])

static uint32_t word(Call *calls[], int lane, int argument) {
    return calls[lane] ? ARGUMENT(calls[lane], argument, uint32_t) : 0;
}

static int quad_source(int lane, int pattern) {
    return (lane & ~3) | (pattern >> 2 * (lane & 3) & 3);
}

WAVE_INSTRUCTION(read_first_lane) {
    EACH_ACTIVE(lane) __builtin_memcpy(calls[lane]->result, any->arguments[0], any->result_bytes);
}

WAVE_INSTRUCTION(read_lane) {
    uint32_t value = 0;
    Call *source = calls[ARGUMENT(any, 1, int32_t)];
    if (source) __builtin_memcpy(&value, source->arguments[0], any->result_bytes);
    EACH_ACTIVE(lane) __builtin_memcpy(calls[lane]->result, &value, any->result_bytes);
}

WAVE_INSTRUCTION(ballot) {
    uint64_t votes = 0;
    EACH_ACTIVE(lane) votes |= (uint64_t)(ARGUMENT(calls[lane], 0, uint8_t) & 1) << lane;
    EACH_ACTIVE(lane) __builtin_memcpy(calls[lane]->result, &votes, any->result_bytes);
}

WAVE_INSTRUCTION(gather) {
    EACH_ACTIVE(lane)
        RESULT(calls[lane], uint32_t) = word(calls, word(calls, lane, 0) / 4 % launch->lanes, 1);
}

WAVE_INSTRUCTION(scatter) {
    uint32_t sent[MOST_LANES] = {0};
    EACH_ACTIVE(lane) sent[word(calls, lane, 0) / 4 % launch->lanes] = word(calls, lane, 1);
    EACH_ACTIVE(lane) RESULT(calls[lane], uint32_t) = sent[lane];
}

WAVE_INSTRUCTION(swizzle) {
    int pattern = ARGUMENT(any, 1, int32_t);
    if (pattern >= 0xC000) fault("a swizzle has a mode that the model lacks");
    EACH_ACTIVE(lane) {
        int by_masks = (((lane & pattern) | pattern >> 5) ^ pattern >> 10) & 31;
        int source = pattern & 0x8000 ? quad_source(lane, pattern) : (lane & 32) | by_masks;
        RESULT(calls[lane], uint32_t) = word(calls, source, 0);
    }
}

// A row is 16 lanes. Negative if the lane has no source.
static int dpp_source(int lane, int control) {
    int row = lane & ~15, place = lane & 15, amount = control & 15;
    if (control <= 0xFF) return quad_source(lane, control);
    switch (control & ~15) {
        case 0x100: return place + amount < 16 ? lane + amount : -1;
        case 0x110: return place >= amount ? lane - amount : -1;
        case 0x120: return row | ((place - amount) & 15);
        case 0x150: return row | amount;
        case 0x160: return lane ^ amount;
    }
    switch (control) {
        case 0x130: return lane + 1 < launch->lanes ? lane + 1 : -1;
        case 0x138: return lane - 1;
        case 0x140: return lane ^ 15;
        case 0x141: return lane ^ 7;
        case 0x142: return row - 1;
        case 0x143: return lane >= 32 ? 31 : -1;
    }
    fault("a DPP move has a control that the model lacks");
}

WAVE_INSTRUCTION(dpp_move) {
    int rows = ARGUMENT(any, 3, int32_t), banks = ARGUMENT(any, 4, int32_t);
    int zero_if_absent = ARGUMENT(any, 5, uint8_t) & 1;
    EACH_ACTIVE(lane) {
        int source = dpp_source(lane, ARGUMENT(any, 2, int32_t));
        int enabled = rows >> lane / 16 & banks >> lane % 16 / 4 & 1;
        uint32_t old = word(calls, lane, 0), absent = zero_if_absent ? 0 : old;
        uint32_t moved = source >= 0 && calls[source] ? word(calls, source, 1) : absent;
        RESULT(calls[lane], uint32_t) = enabled ? moved : old;
    }
}

WAVE_INSTRUCTION(gather_from_other_row) {
    EACH_ACTIVE(lane) {
        int place = word(calls, lane, 2 + lane % 16 / 8) >> 4 * (lane % 8) & 15;
        RESULT(calls[lane], uint32_t) = word(calls, ((lane & ~15) ^ 16) | place, 1);
    }
}

// The upper lanes of the first value change places with the lower lanes of the second.
WAVE_INSTRUCTION(swap_halves) {
    int half = any->variant;
    EACH_ACTIVE(lane) {
        uint32_t *pair = calls[lane]->result;
        pair[0] = lane & half ? word(calls, lane ^ half, 1) : word(calls, lane, 0);
        pair[1] = lane & half ? word(calls, lane, 1) : word(calls, lane ^ half, 0);
    }
}

// Each 16 lanes point to a matrix of 16 columns in shared memory, 8 bytes each, and get its columns.
WAVE_INSTRUCTION(read_transposed) {
    EACH_ACTIVE(lane) {
        int bytes = calls[lane]->variant, rows = 8 / bytes;
        for (int row = 0; row < rows; row++) {
            Call *source = calls[(lane & ~15) + (16 * row + lane % 16) / rows];
            if (!source) fault("a transposed read ran with inactive lanes");
            char *element = ARGUMENT(source, 0, char *) + lane % rows * bytes;
            __builtin_memcpy((char *)calls[lane]->result + row * bytes, element, bytes);
        }
    }
}

// Set bits of a mask's lower or upper word that belong to earlier lanes.
void model_count_earlier_lanes(Call *call) {
    uint32_t earlier = ((1ull << thread % launch->lanes) - 1) >> call->variant;
    int count = __builtin_popcount(ARGUMENT(call, 0, uint32_t) & earlier);
    RESULT(call, int32_t) = ARGUMENT(call, 1, int32_t) + count;
}

void model_select_bytes(Call *call) {
    uint64_t bytes = (uint64_t)ARGUMENT(call, 0, uint32_t) << 32 | ARGUMENT(call, 1, uint32_t);
    for (int i = 0; i < 4; i++) {
        int selector = ARGUMENT(call, 2, uint32_t) >> 8 * i & 0xFF;
        if (selector >= 8 && selector != 12) fault("a byte selector is one that the model lacks");
        ((uint8_t *)call->result)[i] = selector < 8 ? bytes >> 8 * selector : 0;
    }
}
