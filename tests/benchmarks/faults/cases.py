"""The cases. A fault's expected kinds were written down before any case was compared."""

from dataclasses import dataclass

import kernel_bugs as bugs
import planting as plant
import torch
from models import DiffusionUnet, Gru, Lstm, MixtureOfExperts, TensorParallelTransformer, VisionTransformer
from planting import Fault, kernel, setting

WEIGHTS = "other weights"
DATA = "other input data"
ARGUMENT = "another argument"
RANDOM = "random state"
OVERFLOW = "overflow or NaN"
SHAPE = "another shape"
DTYPE = "another dtype"
PRECISION = "lower precision"
SCALE = "constant scale"
OFFSET = "constant offset"
PERMUTED = "permuted values"
REGION = "bad region"
GRADIENT = "wrong gradient"
UNEXPLAINED = "unexplained"


@dataclass(frozen=True)
class Case:
    model: type[torch.nn.Module]
    precision: str  # of the target: a dtype's name, or "autocast" for bfloat16 over float32 weights
    fault: Fault | None = None  # planted on the last rank only
    kinds: tuple[str, ...] = ()
    bench_precision: str | None = None  # None: as the target
    steps: int = 1
    optimizer: str | None = None
    records_optimizer: bool = True
    is_fault_in_optimizer: bool = False
    parallel: str | None = None  # "data" or "tensor"

    @property
    def world_size(self) -> int:
        return 2 if self.parallel else 1


CLEAN = {
    "clean_moe_fp32_sgd": Case(MixtureOfExperts, "float32", steps=2, optimizer="sgd"),
    "clean_moe_bf16": Case(MixtureOfExperts, "bfloat16"),
    "clean_moe_fp16_vs_fp32": Case(MixtureOfExperts, "float16", bench_precision="float32"),
    "clean_vit_fp16": Case(VisionTransformer, "float16"),
    "clean_vit_autocast_vs_fp32": Case(VisionTransformer, "autocast", bench_precision="float32"),
    "clean_vit_fp32_adamw": Case(VisionTransformer, "float32", steps=2, optimizer="adamw", records_optimizer=False),
    "clean_lstm_fp32_adamw": Case(Lstm, "float32", steps=3, optimizer="adamw"),
    "clean_lstm_bf16_vs_fp32": Case(Lstm, "bfloat16", bench_precision="float32"),
    "clean_gru_fp16_vs_fp32": Case(Gru, "float16", bench_precision="float32"),
    "clean_gru_autocast_sgd": Case(Gru, "autocast", steps=2, optimizer="sgd"),
    "clean_unet_fp32": Case(DiffusionUnet, "float32"),
    "clean_unet_autocast": Case(DiffusionUnet, "autocast"),
    "clean_unet_bf16_sgd": Case(DiffusionUnet, "bfloat16", steps=3, optimizer="sgd", records_optimizer=False),
    "clean_ddp_vit_fp32": Case(VisionTransformer, "float32", steps=2, optimizer="sgd", parallel="data"),
    "clean_tp_vit_bf16": Case(TensorParallelTransformer, "bfloat16", parallel="tensor"),
}

FORWARD_KERNELS = {
    "moe_topk_skips_expert": Case(
        MixtureOfExperts, "float32", kernel("topk", bugs.topk_skips_last_column, "*.mlp"), (REGION, UNEXPLAINED)
    ),
    "moe_index_add_overwrites": Case(
        MixtureOfExperts, "float32", kernel("index_add", bugs.index_add_overwrites, "*.mlp"), (REGION,)
    ),
    "moe_softmax_overflow": Case(
        MixtureOfExperts, "float16", kernel("_softmax", bugs.softmax_keeps_maximum, "*.0.attention"), (OVERFLOW,)
    ),
    "vit_gelu_in_fp16": Case(
        VisionTransformer, "float32", kernel("gelu", bugs.result_passes_through(torch.float16), "*.mlp"), (PRECISION,)
    ),
    "vit_k_tile_dropped": Case(
        VisionTransformer, "bfloat16", kernel("addmm", bugs.matmul_drops_last_k_tile, "*.mlp.[02]"), (UNEXPLAINED,)
    ),
    "vit_scores_column_major": Case(
        VisionTransformer,
        "autocast",
        kernel("bmm", bugs.square_result_is_column_major, "*.[01].attention"),
        (PERMUTED,),
    ),
    "lstm_log_softmax_offset": Case(
        Lstm, "float16", kernel("_log_softmax", bugs.log_softmax_sums_twice, "head"), (OFFSET,)
    ),
    "gru_sigmoid_table": Case(
        Gru, "float32", kernel("sigmoid", bugs.sigmoid_from_coarse_table, "cells.?"), (UNEXPLAINED, PRECISION)
    ),
    "unet_conv_in_bf16": Case(
        DiffusionUnet,
        "float32",
        kernel("convolution", bugs.operands_pass_through(torch.bfloat16), "*.conv?"),
        (PRECISION,),
    ),
    "unet_edge_padding": Case(
        DiffusionUnet, "autocast", kernel("convolution", bugs.convolution_pads_with_edge, "down.?.conv?"), (REGION,)
    ),
    "unet_pool_sums": Case(
        DiffusionUnet,
        "bfloat16",
        kernel("avg_pool2d", bugs.pooling_forgets_to_divide, "pools.?"),
        (SCALE,),
        bench_precision="float32",
    ),
    "unet_upsample_layout": Case(
        DiffusionUnet, "float16", kernel("upsample_nearest2d", bugs.result_is_channels_last, "upsamples.?"), (PERMUTED,)
    ),
    "unet_nan_in_second_step": Case(
        DiffusionUnet,
        "autocast",
        kernel("convolution", bugs.convolution_reads_nan_workspace, "*.conv?", from_step=1),
        (OVERFLOW,),
        steps=2,
        optimizer="sgd",
        records_optimizer=False,
    ),
}

BACKWARD_KERNELS = {
    "moe_embedding_gradient_race": Case(
        MixtureOfExperts,
        "float32",
        kernel("embedding_dense_backward", bugs.embedding_gradient_races, "embedding"),
        (GRADIENT, REGION),
    ),
    "vit_softmax_gradient": Case(
        VisionTransformer,
        "float16",
        kernel("_softmax_backward_data", bugs.softmax_gradient_is_diagonal, "*.[01].attention"),
        (GRADIENT,),
        bench_precision="float32",
    ),
    "gru_tanh_gradient": Case(
        Gru, "bfloat16", kernel("tanh_backward", bugs.tanh_gradient_lacks_square, "cells.?"), (GRADIENT,)
    ),
    "unet_weight_gradient": Case(
        DiffusionUnet,
        "bfloat16",
        kernel("convolution_backward", bugs.weight_gradient_misses_last_sample, "*.conv?"),
        (GRADIENT,),
    ),
    "unet_silu_gradient_in_bf16": Case(
        DiffusionUnet,
        "float32",
        kernel("silu_backward", bugs.result_passes_through(torch.bfloat16), "up.?"),
        (PRECISION, GRADIENT),
    ),
}

USER_MISTAKES = {
    "moe_top_1": Case(MixtureOfExperts, "float32", setting("*.mlp", top_k=1), (ARGUMENT,)),
    "unet_norm_groups": Case(DiffusionUnet, "bfloat16", setting("*.norm?", num_groups=8), (ARGUMENT,)),
    "lstm_momentum": Case(
        Lstm, "float32", plant.optimizer_setting(momentum=0.5), (ARGUMENT,), steps=2, optimizer="sgd"
    ),
    "gru_learning_rate": Case(
        Gru,
        "float32",
        plant.optimizer_setting(lr=0.2),
        (WEIGHTS,),
        steps=2,
        optimizer="sgd",
        records_optimizer=False,
        is_fault_in_optimizer=True,
    ),
    "lstm_gate_order": Case(Lstm, "bfloat16", plant.gates_in_onnx_order, (WEIGHTS, PERMUTED)),
    "moe_expert_not_loaded": Case(
        MixtureOfExperts, "float16", plant.missing_from_checkpoint("blocks.0.*.experts.?.[02]"), (WEIGHTS,)
    ),
    "vit_bgr_images": Case(VisionTransformer, "autocast", plant.data(plant.as_bgr), (DATA, PERMUTED)),
    "lstm_truncated_text": Case(Lstm, "float32", plant.data(plant.truncated), (SHAPE, DATA)),
    "lstm_labels_in_third_step": Case(
        Lstm, "bfloat16", plant.data(plant.unshifted_labels, step=2), (DATA,), steps=3, optimizer="sgd"
    ),
    "unet_other_noise": Case(DiffusionUnet, "float32", plant.stray_random_draw, (RANDOM,)),
    "vit_stray_autocast": Case(VisionTransformer, "float32", plant.stray_autocast("*.mlp"), (DTYPE, PRECISION)),
    "vit_scaled_twice": Case(
        VisionTransformer, "bfloat16", setting("*.attention", scales_twice=True), (SCALE, UNEXPLAINED)
    ),
    "vit_heads_not_merged": Case(
        VisionTransformer, "float16", setting("*.attention", head_order=(0, 1, 2, 3)), (PERMUTED, ARGUMENT)
    ),
}

ONE_RANK_OF_TWO = {
    "ddp_gelu_gradient": Case(
        VisionTransformer,
        "float32",
        kernel("gelu_backward", bugs.gelu_gradient_is_a_step, "*.mlp"),
        (GRADIENT,),
        steps=2,
        optimizer="sgd",
        records_optimizer=False,
        parallel="data",
    ),
    "tp_repeated_rows": Case(
        TensorParallelTransformer,
        "bfloat16",
        kernel("addmm", bugs.matmul_repeats_a_row_tile, "*.shard.2"),
        (REGION,),
        parallel="tensor",
    ),
}

CASES = CLEAN | FORWARD_KERNELS | BACKWARD_KERNELS | USER_MISTAKES | ONE_RANK_OF_TWO
