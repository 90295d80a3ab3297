// The 16x16 matrix instructions: MFMA on CDNA and WMMA on RDNA.
//
// Lane l holds row l % 16 of A and column l % 16 of B, and each group of 16 lanes has its own part
// of K. On RDNA3 both groups must hold all of K.
#include <math.h>
#include <string.h>

#include "model.h"

// translate.py puts A's type in the variant's lowest four bits and B's in the next, then SCALED.
static const int BYTES[] = {1, 1, 2, 2, 4};
enum { SIDE = 16, MOST_DEPTH = 128, SCALED = 256 };

static float element(const void *values, int index, Type type) {
    if (type == SINGLE) return ((const float *)values)[index];
    if (type == E4M3 || type == E5M2) {
        static float table[2][256];  // a process models one card
        if (!table[E4M3][1])
            for (int i = 0; i < 512; i++) table[i / 256][i % 256] = fp8_value(i % 256, i / 256);
        return table[type][((const uint8_t *)values)[index]];
    }
    uint16_t bits = ((const uint16_t *)values)[index];
    if (launch->flushes_subnormals && !(bits & (type == HALF ? 0x7C00 : 0x7F80))) return 0;
    if (type == HALF) return ((const _Float16 *)values)[index];
    return (union { uint32_t bits; float value; }){(uint32_t)bits << 16}.value;
}

static Type operand_type(Call *call, int side) {
    Type type = call->variant >> 4 * side & 15;
    if (type != IN_ARGUMENTS) return type;
    type = ARGUMENT(call, 3 + side, int32_t);
    if (type > E5M2) fault("a matrix instruction has a type that the model lacks");
    return type;
}

// In gfx950's scaled instruction a lane holds 16 bytes of each half of K, and the scale of the run
// of 32 that has its group's number, so most of its values are scaled by other lanes. AMD
// gives this layout in Composable Kernel's tests of the instruction.
static float scale_of(Call *calls[], int lane, int side, int index) {
    int k = index / 16 * 64 + lane / SIDE * 16;
    Call *holder = calls[k / 32 * SIDE + lane % SIDE];
    int selected = ARGUMENT(holder, 5 + 2 * side, int32_t);
    int exponent = ARGUMENT(holder, 6 + 2 * side, uint32_t) >> 8 * selected & 255;
    return exponent == 255 ? NAN : ldexpf(1, exponent - 127);
}

static void multiply(Call *calls[], Call *any) {
    int share = any->first_argument_bytes / BYTES[operand_type(any, 0)];
    int is_rdna3 = launch->lanes == 32 && share == 16;
    int groups = is_rdna3 ? 1 : launch->lanes / SIDE, sums = any->result_bytes / 4;
    float operands[2][MOST_DEPTH][SIDE], product[SIDE][SIDE] = {0};
    int is_scaled = any->variant & SCALED;

    for (int lane = 0; lane < launch->lanes; lane++)
        if (!calls[lane]) fault("a matrix instruction ran with inactive lanes");
    for (int lane = 0; lane < launch->lanes; lane++) {
        for (int side = 0; side < 2; side++) {
            const void *values = calls[lane]->arguments[side];
            Type type = operand_type(any, side);
            if (lane / SIDE < groups) {
                for (int i = 0; i < share; i++)
                    operands[side][lane / SIDE * share + i][lane % SIDE] =
                        element(values, i, type) * (is_scaled ? scale_of(calls, lane, side, i) : 1);
            } else if (memcmp(values, calls[lane - SIDE]->arguments[side], share * BYTES[type])) {
                fault("the halves of an RDNA3 wave hold different operands");
            }
        }
    }
    for (int k = 0; k < groups * share; k++)
        for (int row = 0; row < SIDE; row++)
            for (int col = 0; col < SIDE; col++)
                product[row][col] += operands[0][k][row] * operands[1][k][col];
    for (int lane = 0; lane < launch->lanes; lane++) {
        float *before = calls[lane]->arguments[2], *after = calls[lane]->result;
        for (int i = 0; i < sums; i++) {
            int row = is_rdna3 ? 2 * i + lane / SIDE : lane / SIDE * sums + i;
            after[i] = before[i] + product[row][lane % SIDE];
        }
    }
}

void model_multiply(Call *call) { execute_together(multiply, call); }

// V_DOT2_F32_F16, which each lane executes for itself.
void model_add_two_products(Call *call) {
    double sum = ARGUMENT(call, 2, float);
    for (int i = 0; i < 2; i++)
        sum += (double)element(call->arguments[0], i, HALF) * element(call->arguments[1], i, HALF);
    RESULT(call, float) = sum;
}

// LLVM calls this to round to bfloat16, and older libgcc lacks it. _Float16 is returned in the same
// register, and unlike __bf16 does not make this function call itself.
_Float16 __truncsfbf2(float value) {
    uint32_t bits;
    memcpy(&bits, &value, sizeof bits);
    uint16_t rounded = isnan(value) ? 0x7FFF : (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
    return __builtin_bit_cast(_Float16, rounded);
}
