#include <stdint.h>

enum { MOST_LANES = 64 };

// One lane's call of an llvm.amdgcn intrinsic. translate.py fills it in.
typedef struct {
    int32_t site;     // the call's line in the IR
    int32_t variant;  // what the intrinsic's name says, such as its operands' types
    int64_t result_bytes, first_argument_bytes;
    void *result;
    void *arguments[10];
} Call;

#define ARGUMENT(call, index, type) (*(type *)(call)->arguments[index])
#define RESULT(call, type) (*(type *)(call)->result)

typedef struct { uintptr_t start, end; } Range;

// host.py mirrors this.
typedef struct {
    void (*entry)(void *);
    void *arguments;
    int32_t programs, waves, lanes, shared_bytes;
    int32_t fnuz, flushes_subnormals;
    int32_t tensor_count;
    Range *tensors;
} Launch;

extern const Launch *launch;
extern int program, thread;

// An instruction that a wave executes together. A lane that is not active has a null call.
typedef void WaveInstruction(Call *calls[MOST_LANES], Call *any);

void execute_together(WaveInstruction *instruction, Call *call);
void wait_at_barrier(void);
_Noreturn void fault(const char *message);

typedef enum { E4M3, E5M2, HALF, BFLOAT, SINGLE, IN_ARGUMENTS } Type;

float fp8_value(int code, Type type);
