"""The environment variables and packages that can change a result. No others are recorded or compared."""

# Each with the value that it has when it is not set, where its manual gives one.
# Never the whole environment, which holds tokens and passwords.
VARIABLES: dict[str, str | None] = {
    **dict.fromkeys(("HCCL_DETERMINISTIC", "NCCL_DETERMINISTIC", "LCCL_DETERMINISTIC"), "false"),
    **dict.fromkeys(("ASCEND_LAUNCH_BLOCKING", "CUDA_LAUNCH_BLOCKING", "CLOSE_MATMUL_K_SHIFT"), "0"),
    **dict.fromkeys(("HCCL_INTRA_ROCE_ENABLE", "TORCH_ALLOW_TF32_CUBLAS_OVERRIDE"), "0"),
    **dict.fromkeys(("HCCL_INTRA_PCIE_ENABLE", "NVTE_ALLOW_NONDETERMINISTIC_ALGO"), "1"),
    **dict.fromkeys(("ASCEND_RT_VISIBLE_DEVICES", "ATB_LLM_LCOC_ENABLE", "HCCL_ALGO", "HCCL_OP_EXPANSION_MODE")),
    **dict.fromkeys(("INF_NAN_MODE_ENABLE", "VLLM_ASCEND_ENABLE_NZ", "VLLM_ATTENTION_BACKEND", "PYTHONHASHSEED")),
    **dict.fromkeys(("CUBLAS_WORKSPACE_CONFIG", "CUDA_DEVICE_MAX_CONNECTIONS", "CUDA_VISIBLE_DEVICES", "NCCL_ALGO")),
    **dict.fromkeys(("NCCL_PROTO", "NVIDIA_TF32_OVERRIDE", "NVTE_FLASH_ATTN", "NVTE_FUSED_ATTN")),
}

# By the names under which they are imported.
PACKAGES = (
    *("msprobe", "torch", "torch_npu", "mindspore", "numpy", "transformers", "accelerate", "peft", "datasets"),
    *("trl", "deepspeed", "megatron", "megatron.core", "mindspeed", "mindspeed_llm", "mindformers"),
    *("apex", "flash_attn", "transformer_engine", "triton", "vllm", "vllm_ascend", "sglang", "verl"),
)
VERSIONED = (*PACKAGES, "python", "cann")
