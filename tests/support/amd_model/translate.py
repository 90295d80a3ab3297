"""From an AMD kernel's LLVM IR to IR for this CPU, which calls the model for each intrinsic."""

import re
import struct

# The first pattern that matches a name gives the model's function, and a number for it.
_MODELS = [
    (r"workitem\.id\.x", "thread_id", 0),
    (r"workgroup\.id\.x", "program_id", 0),
    (r"wave\.id", "wave_id", 0),
    (r"implicitarg\.ptr", "hidden_arguments", 0),
    (r"s\.barrier(\.wait)?$", "barrier", 0),
    (r"wave\.barrier|s\.wait|wait\.asyncmark", "wave_barrier", 0),
    (r"s\.barrier\.signal|s\.setprio|sched\.|asyncmark", "nothing", 0),
    (r"make\.buffer\.rsrc", "make_buffer", 0),
    (r"raw\.ptr\.buffer\.load\.(async\.)?lds", "buffer_load_to_shared", 0),
    (r"global\.load\.(async\.)?lds", "global_load_to_shared", 0),
    (r"raw\.ptr\.buffer\.load", "buffer_load", 0),
    (r"raw\.ptr\.buffer\.store", "buffer_store", 0),
    (r"readfirstlane", "read_first_lane", 0),
    (r"readlane\.[if](16|32)", "read_lane", 0),
    (r"ballot", "ballot", 0),
    (r"ds\.bpermute$", "gather", 0),
    (r"ds\.permute$", "scatter", 0),
    (r"ds\.swizzle", "swizzle", 0),
    (r"ds\.read\.tr16\.b64", "read_transposed", 2),
    (r"ds\.read\.tr8\.b64", "read_transposed", 1),
    (r"update\.dpp\.[if]32", "dpp_move", 0),
    (r"permlanex16\.[if]32", "gather_from_other_row", 0),
    (r"permlane16\.swap", "swap_halves", 16),
    (r"permlane32\.swap", "swap_halves", 32),
    (r"mbcnt\.lo", "count_earlier_lanes", 0),
    (r"mbcnt\.hi", "count_earlier_lanes", 32),
    (r"perm$", "select_bytes", 0),
    (r"fdot2$", "add_two_products", 0),
    (r"cvt\.pk\.fp8\.f32", "to_codes", 0),
    (r"cvt\.pk\.bf8\.f32", "to_codes", 1),
    (r"cvt\.f32\.fp8", "from_code", 0),
    (r"cvt\.f32\.bf8", "from_code", 1),
    (r"exp2\.f32", "power_of_two", 0),
    (r"rcp\.f32", "reciprocal", 0),
    (r"rsq\.f32", "reciprocal_root", 0),
]
_MATRIX_TYPES = ["fp8", "bf8", "f16", "bf16", "f32", "f8f6f4"]  # as `Type` in model.h
_ANY_TYPE = "|".join(_MATRIX_TYPES)
_MATRIX = re.compile(rf"(?:mfma|wmma)(?:\.scale)?\.f32\.16x16x\d+\.?({_ANY_TYPE})(?:\.(fp8|bf8))?")
# Constant scales of zero make LLVM pick the unscaled form of gfx950's instruction.
_UNSCALED = re.compile(r"mfma\.scale\.(.*(, i32 0){4}\))")
_SCALED = 256  # as in matrix.c

_GPU_ONLY = re.compile(
    r" addrspace\(\d+\)| inreg|amdgpu_kernel | #\d+| syncscope\(\"\S+\"\)|,? ![\w.]+ !\d+"
    r"|^(target |attributes |!|\s+#dbg_).*|\btail (?=call)",
    re.MULTILINE,
)
_NAMED_FLOAT = re.compile(r"(?<= )([+-])(inf|[qs]nan|nan\(\w+\))|\bf0x([0-9A-F]{8})\b")
_DECIMAL_FLOAT = re.compile(r"(?<= )-?\d\.\d+e[+-]\d+")
_INTRINSIC = re.compile(r"@llvm\.amdgcn\.(\S+?)\(")
_TYPE = re.compile(r"\{.*?\}|<\d+ x \w+>|\b(?:ptr|void|float|half|bfloat|i\d+)\b")
_CALL = "{ i32, i32, i64, i64, ptr, [10 x ptr] }"  # as `Call` in model.h


def translate(ir):
    """The result has `void entry(int64_t *arguments)`, with a slot for each of the kernel's."""
    lines, models = [], set()
    ir = _NAMED_FLOAT.sub(_as_hexadecimal, _GPU_ONLY.sub("", ir))
    for number, line in enumerate(ir.splitlines()):
        if " double " not in line:
            line = _DECIMAL_FLOAT.sub(_as_exact_float32, line)
        if found := re.match(r"declare (.*) @llvm\.amdgcn\.(\S+?)\((.*)\)", line):
            model, variant = _model_for(found[2])
            models.add(model)
            signature = _types(found[1])[0], _types(found[3]), model
            if (plain := found[2].replace("mfma.scale.", "mfma.")) != found[2]:
                lines += _adapter(plain, *signature, variant)
                variant |= _SCALED
            lines += _adapter(found[2], *signature, variant)
            continue
        if found := re.match(r"define void @(\w+)\((.*)\)", line):
            lines += _entry(found[1], _types(found[2]))
        if "@llvm.amdgcn." in line:
            line = _UNSCALED.sub(r"mfma.\1", line)
            line = _INTRINSIC.sub(r"@adapter.\1(i32 SITE, ", line).replace("SITE, )", "SITE)")
            line = line.replace("(i32 SITE", f"(i32 {number}")
        lines.append(line)
    return "\n".join([*lines, *(f"declare void @model_{model}(ptr)" for model in sorted(models))])


def _as_hexadecimal(found):
    """Triton 3.9's LLVM spells constants in ways that clang 22 cannot read."""
    sign, name, bits = found.groups()
    if bits:
        (value,) = struct.unpack(">f", bytes.fromhex(bits))
    else:
        value = float(sign + ("inf" if name == "inf" else "nan"))
    return "0x" + struct.pack(">d", value).hex()


def _as_exact_float32(found):
    """A newer LLVM prints the nearest short decimal, and clang 22 takes only an exact one."""
    return "0x" + struct.pack(">d", *struct.unpack("f", struct.pack("f", float(found[0])))).hex()


def _model_for(intrinsic):
    if found := _MATRIX.match(intrinsic):
        a, b = (_MATRIX_TYPES.index(name) for name in (found[1], found[2] or found[1]))
        return "multiply", a | b << 4
    for pattern, model, variant in _MODELS:
        if re.match(pattern, intrinsic):
            return model, variant
    raise NotImplementedError(f"the model lacks llvm.amdgcn.{intrinsic}")


def _types(text):
    return _TYPE.findall(re.sub(r"range\(.*?\)", "", text))


def _size(llvm_type):
    return f"i64 ptrtoint (ptr getelementptr ({llvm_type}, ptr null, i32 1) to i64)"


def _adapter(name, result, parameters, model, variant):
    declared = ["i32 %site", *(f"{each} %value{i}" for i, each in enumerate(parameters))]
    stored = "i8" if result == "void" else result
    first = parameters[0] if parameters else "i8"
    fields = {
        "i32 0": "i32 %site",
        "i32 1": f"i32 {variant}",
        "i32 2": _size(stored),
        "i32 3": _size(first),
        "i32 4": "ptr %result",
    }
    body = [f"%call = alloca {_CALL}", f"%result = alloca {stored}"]
    for i, each in enumerate(parameters):
        body += [f"%slot{i} = alloca {each}", f"store {each} %value{i}, ptr %slot{i}"]
        fields[f"i32 5, i32 {i}"] = f"ptr %slot{i}"
    for i, (path, value) in enumerate(fields.items()):
        body.append(f"%field{i} = getelementptr {_CALL}, ptr %call, i32 0, {path}")
        body.append(f"store {value}, ptr %field{i}")
    body += [f"call void @model_{model}(ptr %call)", f"%out = load {stored}, ptr %result"]
    body.append("ret void" if result == "void" else f"ret {result} %out")
    return [f"define internal {result} @adapter.{name}({', '.join(declared)}) {{", *body, "}"]


def _entry(name, parameters):
    body = []
    for i, each in enumerate(parameters):
        body.append(f"%slot{i} = getelementptr i64, ptr %arguments, i32 {i}")
        body.append(f"%value{i} = load {each}, ptr %slot{i}")
    values = ", ".join(f"{each} %value{i}" for i, each in enumerate(parameters))
    call = f"call void @{name}({values})"
    return ["define void @entry(ptr %arguments) {", *body, call, "ret void", "}"]
