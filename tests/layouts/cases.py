"""The pairs. A job that several of them have is recorded once."""

from dataclasses import replace

from layouts.case import Case
from layouts.job import Job

ONE, DEEP, MOE = Job(), Job(layers=4), Job(experts=8)
TP2, TP4, SP4 = Job(tp=2), Job(tp=4), Job(tp=4, sequence=True)
DTENSOR4 = Job(tp=4, dtensor=True)
CP4, ZIGZAG2 = Job(cp=4), Job(cp=2, zigzag=True, wrapper="ddp")
PP2 = Job(layers=4, pp=2, micro_batches=2, renumbered=True)
VIRTUAL = replace(PP2, chunks=2)
EP4 = Job(experts=8, dp=4, ep=4)
DDP4, FSDP4 = Job(dp=4, wrapper="ddp"), Job(dp=4, wrapper="fsdp")
TP2_PP2, TP2_DP2 = Job(tp=2, pp=2, micro_batches=2, renumbered=True), Job(tp=2, dp=2, wrapper="ddp")
CP2_DP2 = replace(ZIGZAG2, dp=2)
FSDP2_TP2 = Job(tp=2, dtensor=True, dp=2, wrapper="fsdp")
MICRO = Job(micro_batches=4)
PADDED, PACKED = Job(rows="right"), Job(rows="packed", micro_batches=2)
RIGHT, LEFT = Job("one_pass", rows="right"), Job("one_pass", rows="left")
DECODING, GREEDY = Job("decoding", rows="left"), Job("generation", rows="left")
IMAGES, IMAGES_DDP = Job("images"), Job("images", dp=4, wrapper="ddp")
SERVER, SERVER_TP2 = Job("serving"), Job("serving", tp=2)
MEGATRON, MEGATRON_TP2 = Job("megatron"), Job("megatron", tp=2)
MEGATRON_SP2_PP2 = Job("megatron", tp=2, sequence=True, pp=2, micro_batches=2)

REDUCED_GRADIENTS = r"^Optimizer\..*parameters_grad|Distributed\.\w*(all_reduce|reduce_scatter)"
LOSS_SCALE = r"cross_entropy|__truediv__|(lm_head\.\w+|root\.\w+)\.(backward|parameters_grad)"
POSITIONS = r"rotary_emb\."


def narrow(job):
    return replace(job, dtype="bfloat16")


def two_steps(job):
    return replace(job, steps=2, records_update=True)


def faulty(target, fault, bench, accept, rank=None, forks=False):
    return Case(replace(target, fault=fault), bench, accept, rank, forks)


def attention(layer, direction):
    """Match the attention module and the calls that it makes itself, but not its projections."""
    return rf"layers\.{layer}\.self_attn\.Attention\.{direction}"


CLEAN = {
    "tp4": Case(TP4, ONE),
    "tp4_bf16": Case(narrow(TP4), narrow(ONE)),
    "tp4_bf16_against_float32": Case(narrow(TP4), ONE),
    "sp4": Case(SP4, ONE),
    "dtensor4": Case(DTENSOR4, ONE),
    "dtensor_sp2": Case(Job(tp=2, dtensor=True, sequence=True), ONE),
    "cp4": Case(CP4, ONE),
    "cp2_zigzag": Case(ZIGZAG2, ONE),
    "pp4": Case(Job(layers=4, pp=4, micro_batches=2), DEEP),
    "pp2_renumbered": Case(PP2, DEEP),
    "pp2_virtual": Case(VIRTUAL, DEEP),
    "pipelining_1f1b": Case(Job("pipelining", pp=2, micro_batches=4), ONE),
    "pipelining_interleaved": Case(Job("pipelining", layers=4, pp=2, chunks=2, micro_batches=2), DEEP),
    "ep4": Case(EP4, MOE),
    "ep2_dp4": Case(replace(EP4, ep=2), MOE),
    "ddp4": Case(DDP4, ONE),
    "ddp4_two_steps": Case(two_steps(DDP4), two_steps(ONE)),
    "ddp2_micro_batches_padded": Case(Job(dp=2, wrapper="ddp", micro_batches=2, rows="right"), PADDED),
    "fsdp4": Case(FSDP4, ONE),
    "fsdp4_bf16": Case(narrow(FSDP4), narrow(ONE)),
    "fsdp1": Case(Job(dp=2, wrapper="fsdp1"), ONE),
    "hsdp": Case(Job(dp=4, wrapper="hsdp"), ONE),
    "micro_batches": Case(MICRO, ONE),
    # Several kinds at once.
    "tp2_pp2": Case(TP2_PP2, ONE),
    "tp2_dp2": Case(TP2_DP2, ONE),
    "tp2_cp2": Case(Job(tp=2, cp=2, zigzag=True), ONE),
    "cp2_dp2": Case(CP2_DP2, ONE),
    "pp2_dp2": Case(Job(pp=2, dp=2, micro_batches=2), ONE),
    "fsdp2_tp2": Case(FSDP2_TP2, ONE),
    # The bench is split too.
    "one_against_tp4": Case(ONE, TP4),
    "tp4_against_tp2": Case(TP4, TP2),
    "sp4_against_dtensor4": Case(SP4, DTENSOR4),
    "tp2_pp2_against_fsdp4": Case(TP2_PP2, FSDP4),
    "cp2_dp2_against_tp2_dp2": Case(CP2_DP2, TP2_DP2),
    "cp4_against_cp2_zigzag": Case(CP4, ZIGZAG2),
    "ddp4_against_fsdp4": Case(DDP4, FSDP4),
    "ep4_against_ep2": Case(EP4, replace(EP4, ep=2)),
    "pp2_virtual_against_pp2": Case(VIRTUAL, PP2),
    "tp4_against_fsdp4_bf16": Case(narrow(TP4), narrow(FSDP4)),
    # Tokens at other places.
    "packed": Case(PACKED, PADDED),
    "left_padded": Case(LEFT, RIGHT),
    "prompt_alone": Case(Job("one_pass", rows="alone"), LEFT),
    "decoding": Case(DECODING, RIGHT),
    "decoding_bf16": Case(narrow(DECODING), narrow(RIGHT)),
    "generation_tp2": Case(replace(GREEDY, tp=2), GREEDY),
    "generation_forks": Case(replace(GREEDY, tp=2, seed=1), replace(GREEDY, seed=2), forks=True),
    # No tokens.
    "images_ddp4": Case(IMAGES_DDP, IMAGES),
    "images_micro_batches": Case(replace(IMAGES, micro_batches=2), IMAGES),
    # Other implementations.
    "server": Case(SERVER, RIGHT),
    "server_tp2": Case(SERVER_TP2, RIGHT),
    "server_bf16": Case(narrow(SERVER), narrow(RIGHT)),
    "trainer_against_server": Case(LEFT, SERVER_TP2),
    "megatron": Case(MEGATRON, ONE),
    "megatron_tp2_against_tp1": Case(MEGATRON_TP2, MEGATRON),
    "megatron_tp2": Case(MEGATRON_TP2, ONE),
    "megatron_sp2_pp2_against_fsdp4": Case(MEGATRON_SP2_PP2, FSDP4),
}

# fmt: off
FAULTY = {
    "tp4_missing_reduction": faulty(TP4, "output_not_reduced", ONE, r"layers\.1\.self_attn\.(o_proj|Attention)\."),
    "tp4_doubled_reduction": faulty(TP4, "output_reduced_twice", ONE, r"layers\.0\.mlp\.down_proj\..*forward"),
    "tp4_doubled_reduction_bf16": faulty(
        narrow(TP4), "output_reduced_twice", narrow(ONE), r"layers\.0\.mlp\.down_proj\..*forward"),
    "tp4_narrow_reduction": faulty(TP4, "output_reduced_in_bfloat16", ONE, r"layers\.1\.mlp\.down_proj\..*forward"),
    "tp4_missing_backward_reduction": faulty(
        TP4, "input_gradient_not_reduced", ONE, r"layers\.0\.mlp\.(gate_proj\.\w+|MLP)\.backward"),
    "tp4_wrong_shard": faulty(TP4, "last_rank_loads_first_shard", ONE, r"layers\.1\.self_attn\.v_proj\.", 3),
    "tp4_wrong_shard_bf16": faulty(
        narrow(TP4), "last_rank_loads_first_shard", narrow(ONE), r"layers\.1\.self_attn\.v_proj\.", 3),
    "tp4_drifted_replica": faulty(TP4, "norm_drifts_on_rank_2", ONE, r"layers\.1\.post_attention_layernorm\.", 2),
    "tp4_kernel": faulty(TP4, "kernel_on_rank_1", ONE, r"layers\.1\.mlp\.gate_proj\..*forward", 1),
    "tp2_swapped_shards": faulty(TP2, "shards_in_reverse", ONE, r"layers\.0\.mlp\.up_proj\."),
    "sp4_norm_gradient": faulty(
        SP4, "norm_gradient_not_reduced", ONE, r"layers\.1\.input_layernorm\..*(parameters_grad|backward)"),
    "dtensor4_wrong_shard": faulty(DTENSOR4, "last_rank_loads_first_shard", ONE, r"layers\.1\.self_attn\.v_proj\.", 3),
    "cp4_local_positions": faulty(CP4, "positions_count_from_0", ONE, POSITIONS),
    "cp2_zigzag_mask": faulty(ZIGZAG2, "mask_ignores_zigzag", ONE, attention(0, "forward")),
    "cp2_zigzag_key_gradient": faulty(
        ZIGZAG2, "key_gradient_not_reduced", ONE, r"layers\.1\.self_attn\.(Attention|[kv]_proj\.\w+)\.backward"),
    "cp4_missing_gradient_reduction": faulty(
        CP4, "one_gradient_not_reduced", ONE, r"layers\.0\.self_attn\.o_proj\..*parameters_grad"),
    "pp2_narrow_activations": faulty(
        PP2, "activations_sent_in_bfloat16", DEEP,
        r"Distributed\.(isend|recv)|layers\.2\.(DecoderLayer|input_layernorm\.RMSNorm)\.forward"),
    "pp2_narrow_gradients": faulty(
        PP2, "gradients_sent_in_bfloat16", DEEP,
        r"Distributed\.(isend|recv)|layers\.1\.(DecoderLayer|mlp\.MLP|mlp\.down_proj\.Linear)\.backward"),
    "pp2_wrong_layers": faulty(PP2, "stage_loads_by_local_number", DEEP, r"layers\.2\.input_layernorm\.", 1),
    "ep4_wrong_expert": faulty(
        EP4, "rank_1_sends_to_wrong_experts", MOE, r"layers\.1\.mlp\.(\w+Block|experts)\..*forward"),
    "ep4_wrong_weights": faulty(EP4, "experts_load_by_local_number", MOE, r"layers\.1\.mlp\.experts\."),
    "ep4_expert_gradients": faulty(EP4, "expert_gradients_summed_with_others", MOE, r"experts\..*parameters_grad"),
    "ddp4_summed": faulty(DDP4, "gradients_summed", ONE, REDUCED_GRADIENTS),
    "ddp4_not_synchronised": faulty(DDP4, "gradients_never_synchronised", ONE, REDUCED_GRADIENTS),
    "ddp4_narrow_reduction": faulty(DDP4, "gradients_sent_in_float16", ONE, REDUCED_GRADIENTS),
    "ddp4_drifted_replica": faulty(DDP4, "norm_drifts_on_rank_2", ONE, r"layers\.1\.post_attention_layernorm\.", 2),
    "ddp4_mean_of_means": faulty(DDP4, "mean_of_means", ONE, LOSS_SCALE),
    "ddp4_skipped_update": faulty(
        two_steps(DDP4), "rank_3_skips_the_update", two_steps(ONE), r"Optimizer\.step|embed_tokens\..*forward", 3),
    "fsdp4_narrow_reduction": faulty(FSDP4, "narrow_reduction", ONE, REDUCED_GRADIENTS),
    "fsdp4_kernel_bf16": faulty(
        narrow(FSDP4), "kernel_on_rank_1", narrow(ONE), r"layers\.1\.mlp\.gate_proj\..*forward", 1),
    "micro_batches_mean_of_means": faulty(MICRO, "mean_of_means", ONE, LOSS_SCALE),
    "micro_batch_dropped": faulty(MICRO, "last_micro_batch_dropped", ONE, r"parameters_grad|embed_tokens\.|root\."),
    "tp2_dp2_drifted_replica": faulty(
        TP2_DP2, "norm_drifts_on_rank_2", ONE, r"layers\.1\.post_attention_layernorm\.", 2),
    "cp2_dp2_kernel": faulty(CP2_DP2, "kernel_on_rank_1", ONE, r"layers\.1\.mlp\.gate_proj\..*forward", 1),
    "fsdp2_tp2_narrow_reduction": faulty(FSDP2_TP2, "narrow_reduction", ONE, REDUCED_GRADIENTS),
    "tp4_against_tp2_wrong_shard": faulty(
        TP4, "last_rank_loads_first_shard", TP2, r"layers\.1\.self_attn\.v_proj\.", 3),
    "tp2_pp2_against_fsdp4_narrow_activations": faulty(
        TP2_PP2, "activations_sent_in_bfloat16", FSDP4,
        r"Distributed\.(isend|recv)|layers\.1\.(DecoderLayer|input_layernorm\.RMSNorm)\.forward"),
    "cp2_dp2_against_tp2_dp2_kernel": faulty(
        CP2_DP2, "kernel_on_rank_1", TP2_DP2, r"layers\.1\.mlp\.gate_proj\..*forward", 1),
    "packed_leak": faulty(PACKED, "packed_sequences_see_each_other", PADDED, attention(0, "forward")),
    "packed_positions": faulty(PACKED, "positions_restart_at_fixed_length", PADDED, POSITIONS),
    "left_padding_not_masked": faulty(LEFT, "padding_not_masked", RIGHT, attention(0, "forward")),
    "decoding_positions": faulty(DECODING, "new_positions_count_padding", RIGHT, POSITIONS),
    "decoding_cache_rows": faulty(DECODING, "cache_swaps_rows", RIGHT, attention(1, "forward")),
    "generation_forks_on_a_fault": faulty(
        replace(GREEDY, tp=2), "shards_in_reverse", GREEDY, r"layers\.0\.mlp\.up_proj\.", forks=True),
    "images_ddp4_summed": faulty(IMAGES_DDP, "gradients_summed", IMAGES, REDUCED_GRADIENTS),
    "images_batch_norm_not_synchronised": Case(
        replace(IMAGES_DDP, program="images_batch_norm"), Job("images_batch_norm"), r"BatchNorm2d\.forward"),
    "server_gate_and_up_swapped": faulty(SERVER, "gate_and_up_swapped", RIGHT, r"layers\.1\.mlp\.(gate|up)\w*_proj\."),
    "server_stale_weight": faulty(SERVER, "stale_weight", RIGHT, r"layers\.0\.self_attn\.o_proj\."),
    "server_rotary_base": faulty(
        SERVER, "other_rotary_base", RIGHT, r"rotary_emb\.|layers\.0\.self_attn\.\w*Attention\.forward"),
    "server_narrow_cache": faulty(
        SERVER, "cache_in_bfloat16", RIGHT, r"layers\.1\.self_attn\.(attn\.)?\w*Attention\.forward"),
    "server_tp2_missing_reduction": faulty(
        SERVER_TP2, "output_not_reduced", RIGHT, r"layers\.1\.self_attn\.(o_proj|\w*Attention)\."),
    "megatron_qkv_not_interleaved": faulty(
        MEGATRON, "qkv_not_interleaved", ONE, r"layers\.1\.self_att\w+\.(linear_qkv|[qkv]_proj)\."),
    "megatron_tp2_fc1_without_stride": faulty(
        MEGATRON_TP2, "fc1_split_without_stride", MEGATRON, r"layers\.0\.mlp\.(linear_fc1|gate_proj|up_proj)\."),
}
# fmt: on

CASES = CLEAN | FAULTY
