// The transcendental unit. A card's results may be a last bit off these, and it has no subnormals.
#include <math.h>

#include "model.h"

static float flushed(float x) { return fpclassify(x) == FP_SUBNORMAL ? copysignf(0, x) : x; }

static double operand(Call *call) { return flushed(ARGUMENT(call, 0, float)); }

void model_power_of_two(Call *call) { RESULT(call, float) = flushed(exp2(operand(call))); }

void model_reciprocal(Call *call) { RESULT(call, float) = flushed(1 / operand(call)); }

void model_reciprocal_root(Call *call) { RESULT(call, float) = flushed(1 / sqrt(operand(call))); }
