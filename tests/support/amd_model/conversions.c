// V_CVT_PK_FP8_F32, V_CVT_F32_FP8 and their BF8 twins, from section 7.2 of the CDNA3 ISA and its
// like for CDNA4 and RDNA4: round to nearest even, and with FP16_OVFL clear, no saturation.
#include <math.h>

#include "model.h"

float fp8_value(int code, Type type) {
    int mantissa_bits = type == E4M3 ? 3 : 2, bias = (type == E4M3 ? 7 : 15) + launch->fnuz;
    int magnitude = code & 0x7F, exponent = magnitude >> mantissa_bits;
    int significand = magnitude % (1 << mantissa_bits) + (exponent ? 1 << mantissa_bits : 0);
    float value = ldexpf(significand, (exponent ? exponent : 1) - bias - mantissa_bits);
    if (launch->fnuz) {
        if (code == 0x80) value = NAN;
    } else if (magnitude >= (type == E4M3 ? 0x7F : 0x7C)) {
        value = magnitude == 0x7C ? INFINITY : NAN;
    }
    return code & 0x80 ? -value : value;
}

static int nearest_code(float x, Type type) {
    int largest = launch->fnuz ? 0x7F : type == E4M3 ? 0x7E : 0x7B, sign = signbit(x) ? 0x80 : 0;
    // The documents name no code for NaN, so this is one that fp8kit does not use.
    if (isnan(x)) return launch->fnuz ? 0x80 : 0xFF;
    if (fabsf(x) > fp8_value(largest, type)) return launch->fnuz ? 0x80 : sign | (largest + 1);
    int above = 1;
    for (int step = 64; step; step /= 2)
        if (above + step <= largest && fp8_value(above + step - 1, type) < fabsf(x)) above += step;
    double middle = ((double)fp8_value(above - 1, type) + fp8_value(above, type)) / 2;
    int code = above - (fabsf(x) < middle || (fabsf(x) == middle && above % 2));
    return launch->fnuz && !code ? 0 : sign | code;
}

void model_to_codes(Call *call) {
    uint32_t pair = 0, shift = ARGUMENT(call, 3, uint8_t) & 1 ? 16 : 0;
    for (int i = 0; i < 2; i++) pair |= nearest_code(ARGUMENT(call, i, float), call->variant) << 8 * i;
    RESULT(call, uint32_t) = (ARGUMENT(call, 2, uint32_t) & ~(0xFFFFu << shift)) | pair << shift;
}

void model_from_code(Call *call) {
    int code = ARGUMENT(call, 0, uint32_t) >> 8 * ARGUMENT(call, 1, int32_t) & 255;
    RESULT(call, float) = fp8_value(code, call->variant);
}
