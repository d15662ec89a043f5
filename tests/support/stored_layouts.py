"""The layouts of docs/dialects.md, each as a config and the tensors of one weight."""

from typing import NamedTuple

import torch

from tests.support.checkpoints import DOWN, LAYER
from tests.support.layouts import E8M0, swizzled

F32, BF16, U8, E4M3 = torch.float32, torch.bfloat16, torch.uint8, torch.float8_e4m3fn
MATRIX, STACK = (320, 448), (3, 256, 128)
EXPERTS = LAYER + "mlp.experts"
TENSOR, ROW, MX = (None, None), (1, None), (1, 32)


class Layout(NamedTuple):
    """`stored` makes the tensors that follow `module` from codes, scales and a scalar of 4."""

    config: dict
    element: str
    block: tuple
    dtype: torch.dtype
    stored: object
    format: str
    activations: str
    shape: tuple = MATRIX
    module: str = DOWN
    parameter: str = "weight"
    #: From the values of codes and block scales to those of the parameter.
    finish: object = lambda values: values


def named(data="weight", scale="weight_scale", *scalars, codes=None, grid=None, more=None):
    def stored(q, s):
        own = {data: codes(q) if codes else q, scale: grid(s) if grid else s}
        return own | {name: torch.tensor(4.0) for name in scalars} | (more or {})

    return stored


def method(name, model=None, **fields):
    return (model or {}) | {"quantization_config": {"quant_method": name, **fields}}


def fp8(block=(128, 128), scheme="dynamic", **fields):
    return method("fp8", weight_block_size=block, activation_scheme=scheme, **fields)


def modelopt(algorithm, **fields):
    return method("modelopt", quant_algo=algorithm, **fields)


def ct(inputs=None, bits=8, **weights):
    group = {
        "targets": ["Linear"],
        "weights": {"type": "float", "num_bits": bits, **weights},
        "input_activations": inputs and {"dynamic": inputs == "dynamic"},
    }
    return method("compressed-tensors", config_groups={"a": group})


def quark(weight, dynamic=None, model=None, **fields):
    inputs = None if dynamic is None else {"is_dynamic": dynamic}
    layer = {"weight": weight, "input_tensors": inputs}
    return method("quark", model, global_quant_config=layer, **fields)


def quark_mx(dtype):
    return {"dtype": dtype, "qscheme": "per_group", "group_size": 32, "scale_format": "e8m0"}


def quark_fp8(scheme, dtype="fp8_e4m3", **fields):
    return {"dtype": dtype, "qscheme": scheme, **fields}


def scalar(s):
    return s.reshape(())


def flipped(x):
    return x.mT.contiguous()


def times(factor):
    return lambda values: values * factor


def fp8_layout(config, block, stored, format, activations="dynamic", dtype=F32, **options):
    return Layout(config, "e4m3", block, dtype, stored, format, activations, **options)


def mxfp4(config, stored, activations="dynamic", dtype=U8, **options):
    return Layout(config, "e2m1", MX, dtype, stored, "mxfp4", activations, **options)


def nvfp4(config, stored, factor, activations="static", **options):
    options |= {"finish": times(factor)}
    return Layout(config, "e2m1", (1, 16), E4M3, stored, "nvfp4", activations, **options)


def stack(parameter):
    return {"shape": STACK, "module": EXPERTS, "parameter": parameter}


def four_over_six(parameter="weight", *lead):
    sizes = torch.tensor([256, 128, 256, 128, 1, 1], dtype=torch.int32).repeat(*lead, 1)
    name = f"quantized_{parameter}_"
    more = {name + "metadata": sizes, name + "amax": torch.full((*lead, 1), 3.0)}
    return named(name + "values", name + "scale_factors", grid=swizzled, more=more)


def fp_quant(rotation):
    more = {"forward_hadamard_matrix": rotation, "backward_hadamard_matrix": torch.randn(16, 16)}
    names = "qweight", "scales", "weight_global_scale", "act_global_scale"
    return named(*names, grid=lambda s: s.view(U8), more=more)


INV, PLAIN, STATIC = (
    named(scale="weight_scale_inv"),
    named(),
    named("weight", "weight_scale", "input_scale"),
)
MODELOPT_NVFP4 = named("weight", "weight_scale", "weight_scale_2", "input_scale")
CT_NVFP4 = "weight_packed", "weight_scale", "weight_global_scale", "input_global_scale"
EXPERT = {"module": "layers.0.ffn.experts.0.w1"}
EMBEDDING = {"module": "model.embed_tokens", "activations": "none"}
INKLING2 = {"model_type": "inkling2", "architectures": ["Inkling2ForCausalLM"]}
AMAX = {
    "w13_weight_amax": torch.tensor([2.0, 4, 6]),
    "w13_weight_outer_scale_denominator": torch.tensor([8.0]),
}
MIXED = {EXPERTS: {"quant_algo": "FP8_BLOCK_SCALES", "group_size": 128}}
FBGEMM = method("fbgemm_fp8")

LAYOUTS = {
    "fp8 per tensor": fp8_layout(fp8(None), TENSOR, named(grid=scalar), "fp8"),
    "fp8 static": fp8_layout(
        method("fp8", activation_scheme="static"), TENSOR, STATIC, "fp8", "static"
    ),
    "fp8 activation_scale": fp8_layout(
        fp8(None, "static"),
        TENSOR,
        named("weight", "weight_scale_inv", "activation_scale", grid=scalar),
        "fp8",
        "static",
        BF16,
    ),
    "fp8 qscale": fp8_layout(
        fp8(None, "static"), TENSOR, named("weight", "qscale_weight", "qscale_act"), "fp8", "static"
    ),
    "fp8 qscale rows": fp8_layout(fp8(None), ROW, named(scale="qscale_weight"), "fp8_row"),
    "fp8 static blocks": fp8_layout(
        fp8(scheme="static"),
        (128, 128),
        named("weight", "weight_scale_inv", "activation_scale"),
        "fp8_128x128",
        "static",
    ),
    "fp8 byte scales": fp8_layout(fp8(scale_fmt="ue8m0"), (128, 128), INV, "fp8_128x128", dtype=U8),
    **{
        f"fp8 {r}x{c}": fp8_layout(fp8((r, c)), (r, c), INV, f"fp8_{r}x{c}")
        for r, c in [(64, 64), (1, 128), (256, 256), (48, 128), (128, 24), (1, 32)]
    },
    "fp8 32x32 e8m0": fp8_layout(
        fp8((32, 32)), (32, 32), named(scale="scale"), "mxfp8_32x32", dtype=E8M0
    ),
    "fp8 1x32 e8m0": fp8_layout(fp8(MX), MX, INV, "mxfp8", dtype=U8),
    "fp8 3-D": fp8_layout(
        fp8(),
        (128, 128),
        named("down_proj", "down_proj_scale_inv"),
        "fp8_128x128",
        **stack("down_proj"),
    ),
    "fp8 3-D 64x64": fp8_layout(
        fp8((64, 64)),
        (64, 64),
        named("up_proj", "up_proj_scale_inv"),
        "fp8_64x64",
        **stack("up_proj"),
    ),
    "fp8 3-D per expert": fp8_layout(
        fp8(None, "static"),
        TENSOR,
        named(
            "down_proj",
            "down_proj_scale_inv",
            more={"down_proj_activation_scale": torch.full((3,), 4.0)},
        ),
        "fp8",
        "static",
        **stack("down_proj"),
    ),
    "fp8 3-D per half": fp8_layout(
        fp8(None),
        (128, None),
        named("gate_up_proj", "gate_up_proj_scale_inv"),
        "fp8_row",
        **stack("gate_up_proj"),
    ),
    "fp8 3-D w13": fp8_layout(
        fp8(MX),
        MX,
        named("w13_weight", "w13_weight_scale"),
        "mxfp8",
        dtype=U8,
        **stack("w13_weight"),
    ),
    "fp8 embedding": fp8_layout(
        fp8(scheme="static"), TENSOR, named(grid=torch.flatten), "fp8", **EMBEDDING
    ),
    "fp8 embedding mx": fp8_layout(
        fp8((32, 32)), MX, named(scale="scale"), "mxfp8", dtype=E8M0, **EMBEDDING
    ),
    "fp8 int8 experts": mxfp4(
        fp8(), named(scale="scale", codes=lambda q: q.view(torch.int8)), dtype=E8M0, **EXPERT
    ),
    "fp8 F4 experts": mxfp4(
        fp8(),
        named(scale="scale", codes=lambda q: q.view(torch.float4_e2m1fn_x2)),
        dtype=E8M0,
        **EXPERT,
    ),
    "fp8 uint8 experts": mxfp4(fp8(store_dtype="mxfp4"), PLAIN, **EXPERT),
    "fp8 3-D int8 experts": mxfp4(
        fp8(expert_dtype="fp4"),
        named("down_proj", "down_proj_scale_inv", codes=lambda q: q.view(torch.int8)),
        dtype=E8M0,
        **stack("down_proj"),
    ),
    "fp8 nvfp4 experts": nvfp4(fp8(moe_quant_algo="NVFP4"), MODELOPT_NVFP4, 4, **EXPERT),
    "mxfp8": fp8_layout(method("mxfp8"), MX, INV, "mxfp8", dtype=U8),
    "mxfp8 nvfp4 experts": nvfp4(
        method("mxfp8", moe_quant_algo="nvfp4"), named(*CT_NVFP4), 1 / 4, **EXPERT
    ),
    "mxfp4 layers": mxfp4(method("mxfp4"), PLAIN, "none", **EXPERT),
    "ct static rows": fp8_layout(
        ct("static", strategy="channel"), ROW, STATIC, "fp8_row", "static"
    ),
    "ct static blocks": fp8_layout(
        ct("static", strategy="block", block_structure=[128, 128]),
        (128, 128),
        STATIC,
        "fp8_128x128",
        "static",
    ),
    "ct 64x32": fp8_layout(
        ct(strategy="block", block_structure="64x32"), (64, 32), PLAIN, "fp8_64x32", "none", BF16
    ),
    "ct groups": fp8_layout(
        ct("dynamic", strategy="group", group_size=128), (1, 128), PLAIN, "fp8_1x128"
    ),
    "ct qscale": fp8_layout(
        ct("static", strategy="tensor"),
        TENSOR,
        named("weight", "qscale_weight", "qscale_act"),
        "fp8",
        "static",
    ),
    "ct mxfp4 static": mxfp4(
        ct("static", 4, strategy="group", group_size=32),
        named("weight_packed", "weight_scale", "input_scale"),
        "static",
    ),
    "ct inkling": nvfp4(
        ct("static", 4, strategy="tensor_group", group_size=16),
        named(*(f"w2_weight.{n}" for n in CT_NVFP4)),
        1 / 4,
        **stack("w2_weight"),
    ),
    "modelopt rows": fp8_layout(
        modelopt("FP8_PER_CHANNEL_PER_TOKEN"), ROW, named(grid=torch.flatten), "fp8_row"
    ),
    "modelopt w8a16": fp8_layout(modelopt("W8A16_FP8"), TENSOR, named(grid=scalar), "fp8", "none"),
    "modelopt mixed": fp8_layout(
        modelopt("MIXED_PRECISION", quantized_layers=MIXED),
        (128, 128),
        INV,
        "fp8_128x128",
        module=EXPERTS + ".0.up_proj",
    ),
    "modelopt partial grid": fp8_layout(
        modelopt("fp8_pb_wo"),
        (128, 128),
        named(grid=lambda s: s[:, None, :, None]),
        "fp8_128x128",
        "none",
    ),
    "modelopt 3-D fp8": fp8_layout(
        modelopt("FP8"),
        TENSOR,
        named("down_proj", "down_proj_weight_scale", "down_proj_input_scale"),
        "fp8",
        "static",
        **stack("down_proj"),
    ),
    "modelopt 3-D rows": fp8_layout(
        modelopt("FP8_PER_CHANNEL_PER_TOKEN"),
        ROW,
        named("down_proj", "down_proj_weight_scale", codes=flipped, grid=flipped),
        "fp8_row",
        finish=flipped,
        **stack("down_proj"),
    ),
    "modelopt w4a8 mx": mxfp4(modelopt("W4A8_MXFP4_FP8"), STATIC, "static"),
    "modelopt w4a8 nv": nvfp4(modelopt("W4A8_NVFP4_FP8"), MODELOPT_NVFP4, 4),
    "modelopt w4a8 nv 32": Layout(
        modelopt("W4A8_NVFP4_FP8", group_size=32),
        "e2m1",
        MX,
        E4M3,
        MODELOPT_NVFP4,
        "nvfp4_1x32",
        "static",
        finish=times(4),
    ),
    "modelopt embedding": nvfp4(
        modelopt("NVFP4"), named("weight", "weight_scale", "weight_scale_2"), 4, **EMBEDDING
    ),
    "modelopt inkling": nvfp4(
        modelopt("NVFP4"),
        named(
            "w2_weight",
            "w2_weight.scale",
            "w2_weight.scale2",
            "w2_weight.input_amax",
            more={"w2_weight.original_shape": torch.tensor(STACK)},
        ),
        4,
        **stack("w2_weight"),
    ),
    "inkling2 nvfp4": nvfp4(
        INKLING2,
        named("w13_weight", "w13_weight_scale", more=AMAX),
        torch.tensor([0.25, 0.5, 0.75])[:, None, None],
        "dynamic",
        **stack("w13_weight"),
    ),
    "inkling2 mxfp8": fp8_layout(
        INKLING2 | modelopt("NVFP4"),
        MX,
        named("w13_weight", "w13_weight_scale"),
        "mxfp8",
        dtype=U8,
        **stack("w13_weight"),
    ),
    "fbgemm": fp8_layout(FBGEMM, ROW, named(more={"input_scale_ub": torch.ones(1)}), "fp8_row"),
    "fbgemm gate_up": fp8_layout(
        FBGEMM,
        ROW,
        named("gate_up_proj", "gate_up_proj_scale", codes=flipped, grid=flipped),
        "fp8_row",
        finish=flipped,
        **stack("gate_up_proj"),
    ),
    "fbgemm down": fp8_layout(
        FBGEMM,
        ROW,
        named("down_proj", "down_proj_scale", codes=flipped),
        "fp8_row",
        finish=flipped,
        **stack("down_proj"),
    ),
    "quark fp8": fp8_layout(quark(quark_fp8("per_tensor"), False), TENSOR, STATIC, "fp8", "static"),
    "quark e5m2": Layout(
        quark(quark_fp8("per_tensor", "fp8_e5m2")), "e5m2", TENSOR, F32, PLAIN, "fp8_e5m2", "none"
    ),
    "quark rows": fp8_layout(
        quark(quark_fp8("per_channel", ch_axis=0), True), ROW, named(grid=torch.flatten), "fp8_row"
    ),
    "quark blocks": fp8_layout(
        quark(quark_fp8("per_block", block_size=[128, 128]), True),
        (128, 128),
        PLAIN,
        "fp8_128x128",
        dtype=E8M0,
    ),
    "quark 32x32": fp8_layout(
        quark(quark_fp8("per_block", block_size=[32, 32]), True),
        (32, 32),
        PLAIN,
        "mxfp8_32x32",
        dtype=U8,
    ),
    "quark mxfp8": fp8_layout(quark(quark_mx("fp8_e4m3"), True), MX, PLAIN, "mxfp8", dtype=U8),
    "quark mxfp4": mxfp4(quark(quark_mx("fp4"), False), STATIC, "static"),
    "quark e2m3": Layout(quark(quark_mx("fp6_e2m3")), "e2m3", MX, U8, PLAIN, "mxfp6", "none"),
    "quark e3m2": Layout(quark(quark_mx("fp6_e3m2")), "e3m2", MX, U8, PLAIN, "mxfp6_e3m2", "none"),
    "quark nvfp4": nvfp4(
        quark([quark_mx("fp4") | {"group_size": 16}, quark_fp8("per_tensor")], False),
        named("weight", "weight_scale", "weight_scale_2", "input_scale_2"),
        4,
    ),
    "quark by layer": fp8_layout(
        quark(
            quark_mx("fp4"), layer_quant_config={"*down_proj": {"weight": quark_fp8("per_tensor")}}
        ),
        TENSOR,
        PLAIN,
        "fp8",
        "none",
    ),
    "auto-round mxfp4": mxfp4(
        method("auto-round", data_type="mx_fp4e2m1", act_bits=4), named("weight_packed")
    ),
    "auto-round mxfp8": fp8_layout(
        method("auto-round", data_type="mx_fp"), MX, PLAIN, "mxfp8", "none", U8
    ),
    "auto-round blocks": fp8_layout(
        method("auto-round", data_type="fp", group_size=[128, 128], act_bits=8),
        (128, 128),
        INV,
        "fp8_128x128",
    ),
    "fp-quant nvfp4": nvfp4(method("fp_quant"), fp_quant(torch.eye(16)), 1 / 4),
    "fp-quant mxfp4": mxfp4(
        method("fp_quant", forward_dtype="mxfp4"), fp_quant(torch.eye(32)), finish=times(1 / 4)
    ),
    "fouroversix": nvfp4(
        method("fouroversix"), four_over_six(), 3 / 1536, "dynamic", shape=STACK[1:]
    ),
    "fouroversix static": nvfp4(
        method("fouroversix", scale_rule="static_6"),
        four_over_six(),
        3 / 2688,
        "dynamic",
        shape=STACK[1:],
    ),
    "fouroversix mxfp4": mxfp4(
        method("fouroversix", dtype="mxfp4"), four_over_six(), dtype=E8M0, shape=STACK[1:]
    ),
    "fouroversix 3-D": nvfp4(
        method("fouroversix"),
        four_over_six("down_proj", 3),
        3 / 1536,
        "dynamic",
        **stack("down_proj"),
    ),
}
