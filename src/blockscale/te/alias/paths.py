"""Transformer Engine's module paths, and the names that blockscale lacks.

A lacking name is here if programs import it unconditionally. One that clients probe for must not
be, since they would take it for a feature: Megatron uses `general_gemm`, `_SplitAlongDim` and
`cpu_offload` unasked wherever they import, and has code of its own for where they do not.
"""

ROOT, EXTENSION = "transformer_engine", "transformer_engine_torch"
PYTORCH = f"{ROOT}.pytorch"

_OF_PYTORCH = """
    attention attention.dot_product_attention attention.multi_head_attention attention.rope
    constants cpp_extensions distributed float8_tensor fp8 quantization quantized_tensor
    transformer utils
    module module.base module.fp8_padding module.fp8_unpadding module.grouped_linear
    module.layernorm module.layernorm_linear module.layernorm_mlp module.linear module.rmsnorm
    optimizers optimizers.fused_adam optimizers.fused_sgd optimizers.multi_tensor_apply
    tensor tensor.float8_blockwise_tensor tensor.float8_tensor tensor.grouped_tensor
    tensor.mxfp8_tensor tensor.nvfp4_tensor tensor.quantized_tensor tensor.utils
    tensor.storage tensor.storage.float8_blockwise_tensor_storage
    tensor.storage.float8_tensor_storage tensor.storage.mxfp8_tensor_storage
    tensor.storage.nvfp4_tensor_storage
"""

#: Each of these has all names of `blockscale.te`, which is flat.
SERVED = frozenset(
    [EXTENSION, f"{ROOT}.common.recipe", PYTORCH, *(f"{PYTORCH}.{p}" for p in _OF_PYTORCH.split())]
)

_LACKING = {
    PYTORCH: """
        CusolverMpCtx DelayedScalingRequest FusedMLAQUpProjRopeQuant HybridQuantizedTensor
        HybridQuantizedTensorStorage HybridQuantizer IdentityQuantizer IdentityTensor
        IdentityTensorStorage InferenceParams ManualOffloadSynchronizer QuantizerRequest
        QuantizerRole UserBufferQuantizationMode deinterleave_glu_tensor destroy_ub
        get_cpu_offload_context get_cudnn_version initialize_ub interleave_glu_tensor
        make_graphed_callables mark_not_offload moe_permute moe_permute_and_pad_with_probs
        moe_permute_with_probs moe_sort_chunks_by_index moe_sort_chunks_by_index_with_probs
        moe_unpermute newton_schulz onnx_export parallel_cross_entropy prepare_for_saving
        restore_from_func_ctx restore_from_saved
    """,
    f"{ROOT}.common.recipe": "CustomRecipe",
    f"{PYTORCH}.attention": "InferenceParams",
    f"{PYTORCH}.attention.inference": "InferenceParams",
    f"{PYTORCH}.export": "onnx_export",
    f"{PYTORCH}.graph": "make_graphed_callables",
    f"{PYTORCH}.module.base": "destroy_ub initialize_ub",
    f"{PYTORCH}.ops": """
        AllGather AllReduce BasicLinear Bias FusibleOperation GEGLU GELU LayerNorm Linear
        MakeExtraOutput Quantize RMSNorm ReGLU ReLU ReduceScatter Sequential SiLU SwiGLU
    """,
    f"{PYTORCH}.router": """
        fused_compute_score_for_moe_aux_loss fused_moe_aux_loss fused_topk_with_score_function
    """,
}
#: By path, the names that import, and raise when they are used.
LACKING = {path: names.split() for path, names in _LACKING.items()}

PATHS = frozenset([ROOT, f"{ROOT}.common", *SERVED, *LACKING])
